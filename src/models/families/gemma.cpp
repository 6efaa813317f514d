#include <cmath>

#include "models/families/llama.h"

namespace lockstep {
namespace {

constexpr std::string_view kDefaults = R"({"hidden_size": 2304, "intermediate_size": 9216,
    "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "sliding_window": 4096})";

float read_cap(const JsonObject& config, const std::string& key) {
  return config.has(key) ? static_cast<float>(config.positive(key)) : 0;
}

// Llama with a norm after each block too. Every norm multiplies by 1 + its weight.
ModelSpec read_gemma_without_rotary(const JsonObject& config) {
  if (config.flag("use_bidirectional_attention", false))
    config.refuse("use_bidirectional_attention", "false");
  ModelSpec model = read_llama_without_rotary(config, "hidden_activation");
  model.overflows_fp16 = true;
  model.embedding_multiplier = std::sqrt(static_cast<float>(model.width));
  model.logit_cap = read_cap(config, "final_logit_softcapping");
  const auto norm = [&](const std::string& module) {
    Affine affine = model.norm_named(module);
    affine.weight.offset = 1;
    return affine;
  };
  model.final_norm = norm("model.norm");
  const auto scale = static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar", 256)));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = llama_layer(i);
    LayerSpec& layer = model.layers[i];
    layer.attention().scale = scale;
    layer = {
        BlockSpec{norm(at + "input_layernorm"), layer.attention(), norm(at + "post_attention_layernorm")},
        BlockSpec{norm(at + "pre_feedforward_layernorm"), layer.mlp(),
                  norm(at + "post_feedforward_layernorm")}};
  }
  return model;
}

// Every `period`th layer is full.
std::vector<bool> read_sliding(const JsonObject& config, const ModelSpec& model, int64_t period) {
  return read_sliding_layers(config, model.layers.size(), read_window(config),
                             [&](int64_t layer) { return (layer + 1) % period != 0; });
}

// rope_parameters has a set for each type of layer. The older rope_scaling concerns the full layers alone.
Rotary read_gemma3_rotary(const JsonObject& config, int64_t head_dim, bool sliding) {
  const JsonObject by_type = config.object("rope_parameters");
  for (const std::string& key : by_type.keys()) {
    if (key != "full_attention" && key != "sliding_attention")
      config.refuse("rope_parameters", "a set for full_attention and one for sliding_attention");
  }
  JsonObject parameters = by_type.object(sliding ? "sliding_attention" : "full_attention");
  const double base = parameters.positive("rope_theta", sliding ? config.positive("rope_local_base_freq", 1e4)
                                                                : config.positive("rope_theta", 1e6));
  if (!sliding && !config.object("rope_scaling").keys().empty()) parameters = config.object("rope_scaling");
  return read_whole_rotary(config, parameters, head_dim, base).rotary;
}

}  // namespace

ModelSpec read_gemma2(const JsonObject& stated) {
  const JsonObject config = stated.with_defaults(kDefaults).with_defaults(R"({"vocab_size": 256000,
      "max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30})");
  ModelSpec model = read_gemma_without_rotary(config);
  set_rotary(model, read_whole_rotary(config, rotary_parameters(config), model.layers[0].attention().head_dim,
                                      config.positive("rope_theta", 1e4)));
  set_windows(model, read_sliding(config, model, 2), read_window(config));
  for (LayerSpec& layer : model.layers)
    layer.attention().score_cap = read_cap(config, "attn_logit_softcapping");
  return model;
}

// Norms of the queries and keys take the place of the cap on scores, whose key transformers ignores here.
ModelSpec read_gemma3(const JsonObject& stated) {
  const JsonObject config = stated.with_defaults(kDefaults).with_defaults(
      R"({"vocab_size": 262208, "max_position_embeddings": 131072})");
  ModelSpec model = read_gemma_without_rotary(config);
  add_head_norms(model, 1);
  model.max_positions = config.size("max_position_embeddings");  // It counts the scaling already.
  const std::vector<bool> sliding = read_sliding(config, model, config.size("sliding_window_pattern", 6));
  set_windows(model, sliding, read_window(config));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    AttentionSpec& attention = model.layers[i].attention();
    attention.rotary = read_gemma3_rotary(config, attention.head_dim, sliding[i]);
  }
  return model;
}

}  // namespace lockstep
