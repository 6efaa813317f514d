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

}  // namespace lockstep
