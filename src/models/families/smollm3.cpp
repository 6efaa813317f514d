#include "models/families/llama.h"

namespace lockstep {
namespace {

// In spite of its name, no_rope_layers has a 1 for each layer that does rotate.
std::vector<int64_t> read_rotating_layers(const JsonObject& config, int64_t layers) {
  std::vector<int64_t> rotates = config.integers("no_rope_layers");
  if (config.has("no_rope_layers") && std::ssize(rotates) < layers)
    config.refuse("no_rope_layers", fmt::format("a 0 or 1 for each of the {} layers", layers));
  const int64_t interval = config.size("no_rope_layer_interval", 4);
  while (std::ssize(rotates) < layers) rotates.push_back((std::ssize(rotates) + 1) % interval);
  return rotates;
}

}  // namespace

// Llama in which some layers do not rotate. Those are the ones that may have a window.
ModelSpec read_smollm3(const JsonObject& stated) {
  const JsonObject config = stated.with_defaults(R"({"vocab_size": 128256, "hidden_size": 2048,
      "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4, "rope_theta": 2e6,
      "max_position_embeddings": 32768, "tie_word_embeddings": true})");
  ModelSpec model = read_llama(config);
  const std::vector<int64_t> rotates = read_rotating_layers(config, std::ssize(model.layers));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    if (rotates[i] == 0) model.layers[i].attention().rotary = {};
  }
  const int64_t window = read_window(config);
  const bool slides = config.flag("use_sliding_window", false);
  const auto by_default = [&](int64_t layer) { return slides && rotates[layer] == 0; };
  set_windows(model, read_sliding_layers(config, model.layers.size(), window, by_default), window);
  return model;
}

}  // namespace lockstep
