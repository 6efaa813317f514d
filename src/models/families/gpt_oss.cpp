#include <nlohmann/json.hpp>

#include "models/families/llama.h"

namespace lockstep {

// Llama with biases everywhere, attention sinks, a window in every other layer, and experts with clamped
// gates.
ModelSpec read_gpt_oss(const JsonObject& stated) {
  JsonObject config = stated.with("hidden_act", nullptr).with_defaults(R"({"vocab_size": 201088,
      "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36, "num_attention_heads": 64,
      "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "attention_bias": true, "rms_norm_eps": 1e-5,
      "rope_theta": 150000, "max_position_embeddings": 131072})");
  if (rotary_parameters(config).keys().empty()) {
    config = config.with("rope_parameters", {{"rope_type", "yarn"},
                                             {"factor", 32},
                                             {"truncate", false},
                                             {"original_max_position_embeddings", 4096}});
  }
  if (static_cast<float>(config.positive("swiglu_alpha", kClampedGateSlope)) != kClampedGateSlope)
    config.refuse("swiglu_alpha", fmt::format("{}", kClampedGateSlope));
  ModelSpec model = read_llama(config);
  model.overflows_fp16 = true;
  const int64_t window = read_window(config);
  const auto is_even = [](int64_t layer) { return layer % 2 == 0; };
  set_windows(model, read_sliding_layers(config, model.layers.size(), window, is_even), window);

  ExpertsSpec experts =
      read_expert_counts(config, key_or_alias(config, "num_local_experts", "num_experts"), 128, 4);
  experts.rule.normalizes = true;
  experts.each = {model.layers[0].mlp().width, Activation::ClampedGate};
  experts.cap = static_cast<float>(config.positive("swiglu_limit", 7));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = llama_layer(i);
    const std::string expert = at + "mlp.experts." + ExpertsSpec::kNumber;
    AttentionSpec& attention = model.layers[i].attention();
    attention.sinks = {at + "self_attn.sinks", {attention.heads}};
    experts.router = Affine::of(at + "mlp.router", {experts.count, model.width}, true);
    experts.each.up = Affine::of(expert + ".gate_up_proj", {2 * experts.each.width, model.width}, true);
    experts.each.down = Affine::of(expert + ".down_proj", {model.width, experts.each.width}, true);
    model.layers[i].feed_forward.value().block = experts;
  }
  return model;
}

}  // namespace lockstep
