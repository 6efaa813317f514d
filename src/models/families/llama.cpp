#include "models/families/config_keys.h"

namespace lockstep {
namespace {

AttentionSpec read_attention(const JsonObject& config, int64_t width) {
  const int64_t heads = config.integer("num_attention_heads", 32, 1, kMaxHeads);
  const int64_t kv_heads = config.size("num_key_value_heads", heads);
  const int64_t head_dim = config.integer("head_dim", width / heads, 2, kMaxHeadDim);
  if (heads % kv_heads != 0) config.refuse("num_key_value_heads", fmt::format("a divisor of {}", heads));
  if (head_dim % 2 != 0) config.refuse("head_dim", "an even size, for rotary pairs");
  if (config.flag("rope_interleaved", false)) config.refuse("rope_interleaved", "false");
  for (const JsonObject& place : {config, rotary_parameters(config)}) {
    if (place.positive("partial_rotary_factor", 1) != 1) place.refuse("partial_rotary_factor", "1");
  }
  AttentionSpec attention = AttentionSpec::sized(heads, kv_heads, head_dim);
  attention.rotary = Rotary::scaled(config, head_dim, config.positive("rope_theta", 1e4));
  return attention;
}

}  // namespace

ModelSpec read_llama(const JsonObject& config) {
  ModelSpec model{.norm = NormKind::Rms};
  const int64_t width = model.width = config.size("hidden_size", 4096);
  model.vocab = config.size("vocab_size", 32000);
  model.epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6));
  model.tied_head = config.flag("tie_word_embeddings", false);
  model.name_ends("model.embed_tokens", "model.norm", "lm_head");

  AttentionSpec attention = read_attention(config, width);
  model.max_positions = read_context(config, attention.rotary);
  if (read_activation(config, "hidden_act", "silu") != Activation::Silu) config.refuse("hidden_act", "silu");
  MlpSpec mlp{config.size("intermediate_size", 11008), Activation::SiluGate};

  const int64_t q_width = attention.heads * attention.head_dim;
  const int64_t kv_width = attention.kv_heads * attention.head_dim;
  const bool attention_bias = config.flag("attention_bias", false);
  const bool mlp_bias = config.flag("mlp_bias", false);
  model.layers.resize(config.integer("num_hidden_layers", 32, 1, kMaxLayers));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = fmt::format("model.layers.{}.", i);
    attention.q = Affine::of(at + "self_attn.q_proj", {q_width, width}, attention_bias);
    attention.k = Affine::of(at + "self_attn.k_proj", {kv_width, width}, attention_bias);
    attention.v = Affine::of(at + "self_attn.v_proj", {kv_width, width}, attention_bias);
    attention.out = Affine::of(at + "self_attn.o_proj", {width, q_width}, attention_bias);
    mlp.gate = Affine::of(at + "mlp.gate_proj", {mlp.width, width}, mlp_bias);
    mlp.up = Affine::of(at + "mlp.up_proj", {mlp.width, width}, mlp_bias);
    mlp.down = Affine::of(at + "mlp.down_proj", {width, mlp.width}, mlp_bias);
    model.layers[i] = {BlockSpec{model.norm_named(at + "input_layernorm"), attention},
                       BlockSpec{model.norm_named(at + "post_attention_layernorm"), mlp}};
  }
  return model;
}

}  // namespace lockstep
