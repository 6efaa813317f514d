#include "models/families/llama.h"
#include "models/families/mamba_keys.h"

namespace lockstep {
namespace {

ModelSpec with_multipliers(ModelSpec model, const JsonObject& config) {
  const auto multiplier = [&](const char* key) { return static_cast<float>(config.positive(key, 1)); };
  model.embedding_multiplier = multiplier("embedding_multiplier");
  for (LayerSpec& layer : model.layers) {
    layer.attention().scale = multiplier("attention_multiplier");
    layer.mixer.value().multiplier = layer.feed_forward.value().multiplier =
        multiplier("residual_multiplier");
  }
  // The head has no bias, so dividing its input divides the logits.
  model.final_norm.weight.factor = 1 / multiplier("logits_scaling");
  return model;
}

Mamba2Spec read_mamba_layer(const JsonObject& config, int64_t width) {
  Mamba2Spec mamba{read_hybrid_sizes(config, width, 256), config.size("mamba_n_heads", 128)};
  const int64_t head_dim = mamba.channels / mamba.heads;
  const bool is_auto = config.has_text("mamba_d_head") && config.text("mamba_d_head") == "auto";
  if (mamba.heads * (is_auto ? head_dim : config.size("mamba_d_head", head_dim)) != mamba.channels)
    config.refuse("mamba_n_heads",
                  fmt::format("heads of mamba_d_head that make {} channels", mamba.channels));
  read_groups(config, "mamba_n_groups", 1, mamba);
  read_dt_limits(config, "time_step_limit", mamba);
  return mamba;
}

MlpSpec read_shared_mlp(const JsonObject& config, const std::string& at, int64_t width,
                        Activation activation) {
  const int64_t hidden = config.size("shared_intermediate_size", 1024);
  const Affine both = Affine::of(at + "input_linear", {2 * hidden, width}, false);
  return {hidden, activation, both.part("gate", 0, hidden), both.part("up", hidden, hidden),
          Affine::of(at + "output_linear", {width, hidden}, false)};
}

}  // namespace

// Llama with four multipliers.
ModelSpec read_granite(const JsonObject& config) { return with_multipliers(read_llama(config), config); }

// Granite with Mamba-2 in most layers, and perhaps with experts beside its MLP.
ModelSpec read_granite_hybrid(const JsonObject& config) {
  const std::string positions = config.text("position_embedding_type", "nope");
  if (positions != "nope" && positions != "rope") config.refuse("position_embedding_type", "nope or rope");
  const bool rotates = positions == "rope";
  ModelSpec model = with_multipliers(
      rotates ? read_llama(config) : read_llama_without_rotary(config, "hidden_act"), config);
  if (!rotates) model.max_positions = config.size("max_position_embeddings", 2048);
  const std::vector<bool> recurrent =
      read_recurrent_layers(config, key_or_alias(config, "layers_block_type", "layer_types"),
                            model.layers.size(), [](int64_t) { return true; });
  for (size_t i = 0; i < model.layers.size(); ++i) {
    LayerSpec& layer = model.layers[i];
    const std::string at = llama_layer(i);
    if (recurrent[i]) {
      Mamba2Spec mamba = read_mamba_layer(config, model.width);
      mamba.prefix = at + "mamba.";
      layer.mixer.value().block = mamba;
    }
    const MlpSpec shared = read_shared_mlp(config, at + "shared_mlp.", model.width, layer.mlp().activation);
    if (config.is_zero("num_local_experts")) {
      layer.mlp() = shared;
      continue;
    }
    ExpertsSpec experts = read_expert_counts(config, "num_local_experts", 8, 2);
    experts.rule.normalizes = true;
    experts.each = layer.mlp();
    experts.shared = shared;
    name_experts(experts, at + "block_sparse_moe.router.layer", at + "block_sparse_moe.", model.width);
    layer.feed_forward.value().block = experts;
  }
  return model;
}

}  // namespace lockstep
