#include <algorithm>
#include <nlohmann/json.hpp>

#include "models/families/llama.h"

namespace lockstep {

// Llama with a sliding window.
ModelSpec read_mistral(const JsonObject& stated) {
  const JsonObject config = stated.with_defaults(R"({"intermediate_size": 14336, "num_key_value_heads": 8,
      "max_position_embeddings": 131072, "sliding_window": 4096})");
  ModelSpec model = read_llama(config);
  const int64_t window = read_window(config);
  set_windows(model, read_sliding_layers(config, model.layers.size(), window, [](int64_t) { return true; }),
              window);
  return model;
}

// Mistral with experts.
ModelSpec read_mixtral(const JsonObject& stated) {
  const JsonObject config =
      stated.with_defaults(R"({"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null})");
  ModelSpec model = read_mistral(config);
  ExpertsSpec experts =
      read_expert_counts(config, key_or_alias(config, "num_local_experts", "num_experts"), 8, 2);
  experts.rule.normalizes = true;
  experts.each = model.layers[0].mlp();
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string block = llama_layer(i) + "block_sparse_moe.";
    const std::string at = block + "experts." + ExpertsSpec::kNumber;
    experts.router = Affine::of(block + "gate", {experts.count, model.width}, false);
    experts.each.name(at + ".w1", at + ".w3", at + ".w2", model.width);
    model.layers[i].feed_forward.value().block = experts;
  }
  return model;
}

// Past its original context, Ministral 3 scales each query by its position. That is not implemented, so the
// context ends there.
ModelSpec read_ministral3(const JsonObject& stated) {
  const JsonObject config =
      stated.with_defaults(R"({"vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128,
      "max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "sliding_window": null})");
  const JsonObject parameters = rotary_parameters(config);
  const int64_t original_context = parameters.size("original_max_position_embeddings");
  ModelSpec model =
      read_mistral(config.with("rope_scaling", nullptr)
                       .with("rope_parameters", parameters.with("llama_4_scaling_beta", nullptr).json()));
  model.max_positions = std::min(model.max_positions, original_context);
  return model;
}

}  // namespace lockstep
