#include <algorithm>
#include <nlohmann/json.hpp>

#include "models/families/llama.h"

namespace lockstep {
namespace {

ModelSpec read_qwen(const JsonObject& stated) {
  const JsonObject config = stated.with_defaults(R"({"vocab_size": 151936, "intermediate_size": 22016,
      "num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096})");
  if (config.has("dual_chunk_attention_config"))
    config.refuse("dual_chunk_attention_config", "none, since it is not implemented");
  ModelSpec model = read_llama(config);
  const int64_t window = config.flag("use_sliding_window", false) ? read_window(config) : 0;
  const int64_t full_layers = config.integer("max_window_layers", 28, 0, kMaxDimension);
  const auto is_late = [&](int64_t layer) { return layer >= full_layers; };
  set_windows(model, read_sliding_layers(config, model.layers.size(), window, is_late), window);
  return model;
}

}  // namespace

// Llama with a bias on q, k and v, but none on their output.
ModelSpec read_qwen2(const JsonObject& config) {
  ModelSpec model = read_qwen(config);
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = llama_layer(i) + "self_attn.";
    AttentionSpec& attention = model.layers[i].attention();
    attention.q = Affine::of(at + "q_proj", attention.q.weight.shape, true);
    attention.k = Affine::of(at + "k_proj", attention.k.weight.shape, true);
    attention.v = Affine::of(at + "v_proj", attention.v.weight.shape, true);
    attention.out = Affine::of(at + "o_proj", attention.out.weight.shape, false);
  }
  return model;
}

// Llama with a norm of each query and key.
ModelSpec read_qwen3(const JsonObject& config) {
  ModelSpec model = read_qwen(config.with_defaults(R"({"head_dim": 128})"));
  add_head_norms(model, 0);
  return model;
}

// Qwen3 with experts in most layers or all. If it has a window, every layer does.
ModelSpec read_qwen3_moe(const JsonObject& stated) {
  const JsonObject config = stated.with_defaults(R"({"hidden_size": 2048, "intermediate_size": 6144,
      "num_hidden_layers": 24, "num_key_value_heads": 4})");
  ModelSpec model = read_qwen(config.with("max_window_layers", 0).with("layer_types", nullptr));
  add_head_norms(model, 0);
  const char* count_key = key_or_alias(config, "num_local_experts", "num_experts");
  if (config.is_zero(count_key)) return model;
  ExpertsSpec experts = read_expert_counts(config, count_key, 128, 8);
  experts.rule.normalizes = config.flag("norm_topk_prob", false);
  experts.each = {config.size("moe_intermediate_size", 768), model.layers[0].mlp().activation};
  const std::vector<int64_t> dense = config.integers("mlp_only_layers");
  const int64_t period = config.size("decoder_sparse_step", 1);
  for (int64_t i = period - 1; i < std::ssize(model.layers); i += period) {
    name_experts(experts, llama_layer(i) + "mlp.gate", llama_layer(i) + "mlp.", model.width);
    if (std::ranges::count(dense, i) == 0) model.layers[i].feed_forward.value().block = experts;
  }
  return model;
}

}  // namespace lockstep
