#include "models/families/llama.h"

namespace lockstep {
namespace {

Activation read_gate(const JsonObject& config, const std::string& key) {
  const Activation activation = read_activation(config, key, "silu");
  if (activation == Activation::Silu) return Activation::SiluGate;
  if (activation == Activation::GeluTanh) return Activation::GeluTanhGate;
  config.refuse(key, "silu or gelu_pytorch_tanh");
}

}  // namespace

AttentionSpec read_attention(const JsonObject& config, int64_t width) {
  const int64_t heads = config.integer("num_attention_heads", 32, 1, kMaxHeads);
  const int64_t kv_heads = config.size("num_key_value_heads", heads);
  if (heads % kv_heads != 0) config.refuse("num_key_value_heads", fmt::format("a divisor of {}", heads));
  return AttentionSpec::sized(heads, kv_heads, config.integer("head_dim", width / heads, 2, kMaxHeadDim));
}

void name_attention(AttentionSpec& attention, const std::string& at, int64_t width, bool has_bias) {
  attention.q = Affine::of(at + "q_proj", {attention.q_width(), width}, has_bias);
  attention.k = Affine::of(at + "k_proj", {attention.kv_width(), width}, has_bias);
  attention.v = Affine::of(at + "v_proj", {attention.kv_width(), width}, has_bias);
  attention.out = Affine::of(at + "o_proj", {width, attention.q_width()}, has_bias);
}

ModelSpec read_llama_without_rotary(const JsonObject& config, const std::string& activation_key) {
  ModelSpec model{.norm = NormKind::Rms};
  const int64_t width = model.width = config.size("hidden_size", 4096);
  model.vocab = config.size("vocab_size", 32000);
  model.epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6));
  model.tied_head = config.flag("tie_word_embeddings", false);
  model.name_ends("model.embed_tokens", "model.norm", "lm_head");

  AttentionSpec attention = read_attention(config, width);
  MlpSpec mlp{config.size("intermediate_size", 11008), read_gate(config, activation_key)};
  const bool attention_bias = config.flag("attention_bias", false);
  const bool mlp_bias = config.flag("mlp_bias", false);
  model.layers.resize(config.integer("num_hidden_layers", 32, 1, kMaxLayers));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = llama_layer(i);
    name_attention(attention, at + "self_attn.", width, attention_bias);
    mlp.name(at + "mlp.gate_proj", at + "mlp.up_proj", at + "mlp.down_proj", width, mlp_bias);
    model.layers[i] = {BlockSpec{model.norm_named(at + "input_layernorm"), attention},
                       BlockSpec{model.norm_named(at + "post_attention_layernorm"), mlp}};
  }
  return model;
}

ModelSpec read_llama(const JsonObject& config) {
  ModelSpec model = read_llama_without_rotary(config, "hidden_act");
  set_rotary(model, read_whole_rotary(config, rotary_parameters(config), model.layers[0].attention().head_dim,
                                      config.positive("rope_theta", 1e4)));
  return model;
}

void add_head_norms(ModelSpec& model, float offset) {
  for (size_t i = 0; i < model.layers.size(); ++i) {
    AttentionSpec& attention = model.layers[i].attention();
    attention.q_norm = {.tensor = llama_layer(i) + "self_attn.q_norm.weight",
                        .shape = {attention.head_dim},
                        .offset = offset};
    attention.k_norm = {.tensor = llama_layer(i) + "self_attn.k_norm.weight",
                        .shape = {attention.head_dim},
                        .offset = offset};
  }
}

}  // namespace lockstep
