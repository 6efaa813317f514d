#include <nlohmann/json.hpp>

#include "models/families/llama.h"

namespace lockstep {
namespace {

ScaledRotary read_phi3_rotary(const JsonObject& config, int64_t head_dim) {
  JsonObject parameters = rotary_parameters(config);
  // The first checkpoints' names for it.
  const std::string type = parameters.text(rotary_type_key(parameters), "default");
  if (type == "su" || type == "yarn") parameters = parameters.with("rope_type", "longrope");
  const double fraction =
      parameters.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1));
  return read_rotary(config, parameters, rotated_dims(config, head_dim, fraction),
                     config.positive("rope_theta", 1e4));
}

}  // namespace

// Llama with q, k and v in one tensor, and the gate and `up` in another. Phi-4 is one too.
ModelSpec read_phi3(const JsonObject& stated) {
  const JsonObject config = stated.with_defaults(R"({"vocab_size": 32064, "hidden_size": 3072,
      "intermediate_size": 8192, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096,
      "original_max_position_embeddings": 4096})");
  for (const char* key : {"attention_bias", "mlp_bias", "lm_head_bias"}) {
    if (config.flag(key, false)) config.refuse(key, "false");
  }
  ModelSpec model = read_llama_without_rotary(config, "hidden_act");
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = llama_layer(i);
    AttentionSpec& attention = model.layers[i].attention();
    attention.split_in_order(
        Affine::of(at + "self_attn.qkv_proj", {attention.qkv_width(), model.width}, false));
    MlpSpec& mlp = model.layers[i].mlp();
    const Affine gate_up = Affine::of(at + "mlp.gate_up_proj", {2 * mlp.width, model.width}, false);
    mlp.gate = gate_up.part("gate", 0, mlp.width);
    mlp.up = gate_up.part("up", mlp.width, mlp.width);
  }
  set_rotary(model, read_phi3_rotary(config, model.layers[0].attention().head_dim));
  const int64_t window = read_window(config);
  set_windows(model, read_sliding_layers(config, model.layers.size(), window, [](int64_t) { return true; }),
              window);
  return model;
}

}  // namespace lockstep
