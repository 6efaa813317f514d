#include "models/families/llama.h"

namespace lockstep {

// Llama with four multipliers.
ModelSpec read_granite(const JsonObject& config) {
  const auto multiplier = [&](const char* key) { return static_cast<float>(config.positive(key, 1)); };
  ModelSpec model = read_llama(config);
  model.embedding_multiplier = multiplier("embedding_multiplier");
  for (LayerSpec& layer : model.layers) {
    layer.attention().scale = multiplier("attention_multiplier");
    layer.mixer.value().multiplier = layer.feed_forward.value().multiplier =
        multiplier("residual_multiplier");
  }
  // The head has no bias, so dividing its input divides the logits.
  model.final_norm.weight.factor = 1 / multiplier("logits_scaling");
  return model;
}

}  // namespace lockstep
