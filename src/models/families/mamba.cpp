#include "models/families/mamba_keys.h"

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
  require_silu(config, "hidden_act");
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
  mamba.dt_rank = read_dt_rank(config, "time_step_rank", mamba.width);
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
  if (mamba.heads * head_dim != mamba.channels) {
    config.refuse("num_heads", fmt::format("{} channels in all, in heads of {}", mamba.channels, head_dim));
  }
  read_groups(config, "n_groups", 8, mamba);
  read_dt_limits(config, "time_step_limit", mamba);
  return stack_of(mamba, config, kDefaults);
}

}  // namespace lockstep
