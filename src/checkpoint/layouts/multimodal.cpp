#include "checkpoint/layouts/multimodal.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace lockstep {

JsonObject text_config_of(const JsonObject& config) {
  const auto* wrapper = std::ranges::find(kWrappers, config.text("model_type", ""), &Wrapper::model_type);
  if (wrapper == std::end(kWrappers)) return config;
  if (!config.has("text_config")) config.refuse("text_config", "the config of the text model");
  JsonObject text = config.object("text_config");
  if (!text.has("model_type")) text = text.with("model_type", wrapper->text_model_type);
  // These concern the whole checkpoint, so the wrapper's win.
  for (const char* key : {"tie_word_embeddings", "bos_token_id", "eos_token_id", "dtype", "torch_dtype",
                          "quantization_config", "compression_config", "transformers_weights"}) {
    if (config.has(key)) text = text.with(key, config.json().at(key));
  }
  return text;
}

// Publishers' files have the first form of each name. transformers holds the second, and saves either.
std::optional<std::string> text_name_of(std::string name) {
  const std::string model = "model.";
  const std::string text = "language_model.";
  // Some releases saved Qwen3.5 with this part repeated, and with the vision tower under it.
  while (name.starts_with(model + text)) name.erase(model.size(), text.size());
  for (const std::string part : {"vision_tower.", "multi_modal_projector.", "visual.", "mtp."}) {
    if (name.starts_with(part) || name.starts_with(model + part)) return std::nullopt;
  }
  return name.starts_with(text) ? name.substr(text.size()) : name;
}

}  // namespace lockstep
