#include "models/families/config_keys.h"

namespace lockstep {

Activation read_activation(const JsonObject& config, const std::string& key, const std::string& fallback) {
  const std::string name = config.text(key, fallback);
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return Activation::GeluTanh;
  if (name == "gelu") return Activation::GeluErf;
  if (name == "relu") return Activation::Relu;
  if (name == "relu2") return Activation::ReluSquared;
  if (name == "silu" || name == "swish") return Activation::Silu;
  config.refuse(key, "gelu, gelu_new, gelu_fast, gelu_pytorch_tanh, relu, relu2 or silu");
}

AttentionSpec read_heads(const JsonObject& config, const std::string& key, int64_t fallback, int64_t width) {
  const int64_t heads = config.integer(key, fallback, 1, kMaxHeads);
  if (width % heads != 0 || width / heads > kMaxHeadDim) {
    config.refuse(
        key, fmt::format("a divisor of the width, {}, that leaves heads of at most {}", width, kMaxHeadDim));
  }
  return AttentionSpec::sized(heads, heads, width / heads);
}

void set_rotary(ModelSpec& model, const ScaledRotary& scaled) {
  for (LayerSpec& layer : model.layers) {
    if (AttentionSpec* attention = layer.find_attention()) attention->rotary = scaled.rotary;
  }
  model.max_positions = scaled.context;
}

std::vector<bool> read_sliding_layers(const JsonObject& config, size_t layers, int64_t window,
                                      const std::function<bool(int64_t layer)>& by_default) {
  std::vector<bool> sliding;
  for (const std::string& type : config.texts("layer_types")) {
    if (type != "sliding_attention" && type != "full_attention" && type != "attention")
      config.refuse("layer_types", "only full_attention and sliding_attention");
    sliding.push_back(type == "sliding_attention");
    if (sliding.back() && window == 0)
      config.refuse("layer_types", "only full_attention, since no sliding_window is in use");
  }
  if (config.has("layer_types") && sliding.size() != layers)
    config.refuse("layer_types", fmt::format("one for each of the {} layers", layers));
  while (sliding.size() < layers) sliding.push_back(by_default(std::ssize(sliding)));
  return sliding;
}

int64_t read_window(const JsonObject& config) {
  return config.has("sliding_window") ? config.integer("sliding_window", {}, 1, INT64_MAX) : 0;
}

void set_windows(ModelSpec& model, const std::vector<bool>& sliding, int64_t window) {
  if (window >= model.max_positions) return;  // It would hide nothing.
  for (size_t i = 0; i < sliding.size(); ++i) model.layers[i].attention().window = sliding[i] ? window : 0;
}

std::vector<bool> read_recurrent_layers(const JsonObject& config, const std::string& key, size_t layers,
                                        const std::function<bool(int64_t layer)>& by_default) {
  std::vector<bool> recurrent;
  for (const std::string& type : config.texts(key)) {
    recurrent.push_back(type == "linear_attention" || type == "mamba");
    if (!recurrent.back() && type != "full_attention" && type != "attention")
      config.refuse(key, "only linear_attention (or mamba) and full_attention (or attention)");
  }
  if (config.has(key) && recurrent.size() != layers)
    config.refuse(key, fmt::format("one for each of the {} layers", layers));
  while (recurrent.size() < layers) recurrent.push_back(by_default(std::ssize(recurrent)));
  return recurrent;
}

ExpertsSpec read_expert_counts(const JsonObject& config, const std::string& key, int64_t count,
                               int64_t chosen) {
  ExpertsSpec experts{.count = config.integer(key, count, 1, kMaxExperts)};
  const int64_t most = std::min(experts.count, kMaxChosenExperts);
  experts.chosen = config.integer("num_experts_per_tok", chosen, 1, kMaxChosenExperts);
  if (experts.chosen > most)
    config.refuse("num_experts_per_tok", fmt::format("at most the {} experts", most));
  return experts;
}

void name_experts(ExpertsSpec& experts, const std::string& router_module, const std::string& block,
                  int64_t width) {
  const std::string at = block + "experts." + ExpertsSpec::kNumber + ".";
  experts.router = Affine::of(router_module, {experts.count, width}, false);
  experts.each.name(at + "gate_proj", at + "up_proj", at + "down_proj", width);
}

Gpt2Keys::Gpt2Keys(const JsonObject& config, const Defaults& defaults, bool head_has_bias) {
  // Four keys also go by the names that later families use.
  const auto key = [&](const char* own, const char* alias) { return key_or_alias(config, own, alias); };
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
