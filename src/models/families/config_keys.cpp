#include "models/families/config_keys.h"

#include <algorithm>

namespace lockstep {

Activation read_activation(const JsonObject& config, const std::string& key, const std::string& fallback) {
  const std::string name = config.text(key, fallback);
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return Activation::GeluTanh;
  if (name == "gelu") return Activation::GeluErf;
  if (name == "relu") return Activation::Relu;
  if (name == "silu" || name == "swish") return Activation::Silu;
  config.refuse(key, "gelu, gelu_new, gelu_fast, gelu_pytorch_tanh, relu or silu");
}

AttentionSpec read_heads(const JsonObject& config, const std::string& key, int64_t fallback, int64_t width) {
  const int64_t heads = config.integer(key, fallback, 1, kMaxHeads);
  if (width % heads != 0 || width / heads > kMaxHeadDim) {
    config.refuse(
        key, fmt::format("a divisor of the width, {}, that leaves heads of at most {}", width, kMaxHeadDim));
  }
  return AttentionSpec::sized(heads, heads, width / heads);
}

int64_t read_context(const JsonObject& config, const Rotary& rotary) {
  const auto stated = static_cast<double>(config.size("max_position_embeddings", 2048));
  return static_cast<int64_t>(std::min(stated * rotary.context_factor, static_cast<double>(kMaxDimension)));
}

Gpt2Keys::Gpt2Keys(const JsonObject& config, const Defaults& defaults, bool head_has_bias) {
  // Four keys also go by the names that later families use.
  const auto key = [&](const char* own, const char* alias) { return config.has(alias) ? alias : own; };
  model.width = config.size(key("n_embd", "hidden_size"), defaults.width);
  model.vocab = config.size("vocab_size", defaults.vocab);
  model.max_positions = config.size(key("n_positions", "max_position_embeddings"), defaults.positions);
  model.epsilon = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5));
  model.tied_head = config.flag("tie_word_embeddings", defaults.tied_head);
  model.name_ends("transformer.wte", "transformer.ln_f", "lm_head", head_has_bias);
  model.layers.resize(config.integer(key("n_layer", "num_hidden_layers"), defaults.layers, 1, kMaxLayers));
  attention = read_heads(config, key("n_head", "num_attention_heads"), defaults.heads, model.width);
  mlp.width = config.size("n_inner", 4 * model.width);
  mlp.activation = read_activation(config, "activation_function", "gelu_new");
}

}  // namespace lockstep
