#include "models/families/config_keys.h"

namespace lockstep {
namespace {

struct Defaults {
  int64_t width;
  int64_t layers;
  int64_t vocab;
  int64_t state_size;
  bool tied_head;
};

MambaSizes read_sizes(const JsonObject& config, const Defaults& defaults) {
  const std::string activation = config.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") config.refuse("hidden_act", "silu");
  const int64_t width = config.size("hidden_size", defaults.width);
  return {.width = width,
          .channels = width * config.integer("expand", 2, 1, 64),
          .state_size = config.integer("state_size", defaults.state_size, 1, kMaxStateSize),
          .taps = config.integer("conv_kernel", 4, 1, kMaxConvTaps),
          .projection_bias = config.flag("use_bias", false),
          .conv_bias = config.flag("use_conv_bias", true)};
}

// A model whose layers have this mixer, and no feed-forward.
template <class MixerSpec>
ModelSpec stack_of(MixerSpec mixer, const JsonObject& config, const Defaults& defaults) {
  if (!config.flag("rms_norm", true)) config.refuse("rms_norm", "true");
  ModelSpec model{.width = mixer.width, .norm = NormKind::Rms};
  model.vocab = config.size("vocab_size", defaults.vocab);
  model.epsilon = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5));
  model.tied_head = config.flag("tie_word_embeddings", defaults.tied_head);
  model.name_ends("backbone.embeddings", "backbone.norm_f", "lm_head");
  model.layers.resize(config.integer("num_hidden_layers", defaults.layers, 1, kMaxLayers));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = fmt::format("backbone.layers.{}.", i);
    mixer.prefix = at + "mixer.";
    model.layers[i].mixer = {model.norm_named(at + "norm"), mixer};
  }
  return model;
}

}  // namespace

ModelSpec read_mamba(const JsonObject& config) {
  constexpr Defaults kDefaults{768, 32, 50280, 16, true};
  MambaSpec mamba{read_sizes(config, kDefaults)};
  // falcon-mamba-7b's `expand` is wrong, and transformers goes by this key too.
  mamba.channels = config.size("intermediate_size", mamba.channels);
  const int64_t automatic = ceil_div(mamba.width, 16);
  const bool is_auto = config.has_text("time_step_rank") && config.text("time_step_rank") == "auto";
  mamba.dt_rank = is_auto ? automatic : config.size("time_step_rank", automatic);
  if (config.text("model_type") == "falcon_mamba") {
    mamba.selection_epsilon = static_cast<float>(config.positive("mixer_rms_eps", 1e-6));
  }
  return stack_of(mamba, config, kDefaults);
}

ModelSpec read_mamba2(const JsonObject& config) {
  constexpr Defaults kDefaults{4096, 64, 32768, 128, false};
  // norm_before_gate is not read: transformers ignores it, and published configs set it wrongly.
  Mamba2Spec mamba{read_sizes(config, kDefaults)};
  mamba.heads = config.size("num_heads", 128);
  const int64_t head_dim = config.size("head_dim", 64);
  mamba.groups = config.size("n_groups", 8);
  if (mamba.heads * head_dim != mamba.channels) {
    config.refuse("num_heads", fmt::format("{} channels in all, in heads of {}", mamba.channels, head_dim));
  }
  if (mamba.heads % mamba.groups != 0)
    config.refuse("n_groups", fmt::format("a divisor of {} heads", mamba.heads));
  if (config.has("time_step_limit")) {
    const std::vector<double> limits = config.numbers("time_step_limit");
    if (limits.size() != 2 || limits[0] < 0 || limits[0] > limits[1]) {
      config.refuse("time_step_limit", "[least, most], from 0 up");
    }
    mamba.dt_min = static_cast<float>(limits[0]);
    mamba.dt_max = static_cast<float>(limits[1]);
  }
  return stack_of(mamba, config, kDefaults);
}

}  // namespace lockstep
