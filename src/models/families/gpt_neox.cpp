#include "models/families/config_keys.h"

namespace lockstep {
namespace {

ScaledRotary read_partial_rotary(const JsonObject& config, int64_t head_dim) {
  const JsonObject parameters = rotary_parameters(config);
  const double fraction = parameters.positive(
      "partial_rotary_factor", config.positive("rotary_pct", config.positive("partial_rotary_factor", 0.25)));
  return read_rotary(config, parameters, rotated_dims(config, head_dim, fraction),
                     config.positive("rotary_emb_base", config.positive("rope_theta", 1e4)));
}

}  // namespace

ModelSpec read_gpt_neox(const JsonObject& config) {
  ModelSpec model;
  const int64_t width = model.width = config.size("hidden_size", 6144);
  model.vocab = config.size("vocab_size", 50432);
  model.epsilon = static_cast<float>(config.positive("layer_norm_eps", 1e-5));
  model.tied_head = config.flag("tie_word_embeddings", false);
  model.name_ends("gpt_neox.embed_in", "gpt_neox.final_layer_norm", "embed_out");

  AttentionSpec attention = read_heads(config, "num_attention_heads", 64, width);
  const int64_t head_dim = attention.head_dim;
  if (config.size("head_dim", head_dim) != head_dim) {
    config.refuse("head_dim", fmt::format("{}, the width over the heads", head_dim));
  }
  MlpSpec mlp{config.size("intermediate_size", 24576), read_activation(config, "hidden_act", "gelu")};

  const bool biased = config.flag("attention_bias", true);
  const bool parallel = config.flag("use_parallel_residual", true);
  model.layers.resize(config.integer("num_hidden_layers", 44, 1, kMaxLayers));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = fmt::format("gpt_neox.layers.{}.", i);
    attention.split_by_kv_head(Affine::of(at + "attention.query_key_value", {3 * width, width}, biased));
    attention.out = Affine::of(at + "attention.dense", {width, width}, biased);
    mlp.up = Affine::of(at + "mlp.dense_h_to_4h", {mlp.width, width}, true);
    mlp.down = Affine::of(at + "mlp.dense_4h_to_h", {width, mlp.width}, true);
    model.layers[i] = {BlockSpec{model.norm_named(at + "input_layernorm"), attention},
                       BlockSpec{model.norm_named(at + "post_attention_layernorm"), mlp}, parallel};
  }
  set_rotary(model, read_partial_rotary(config, head_dim));
  return model;
}

}  // namespace lockstep
