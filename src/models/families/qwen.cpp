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

}  // namespace lockstep
