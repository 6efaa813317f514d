#pragma once

#include "checkpoint/hub.h"
#include "checkpoint/json_object.h"
#include "checkpoint/tensor.h"

// A LoRA adapter, as peft saves it.
namespace lockstep {

inline constexpr const char* kAdapterConfig = "adapter_config.json";

// What is added to one weight: factor * left * right, as [outputs, inputs] or an embedding's [tokens, width].
struct LowRankUpdate {
  TensorPtr left;
  TensorPtr right;
  float factor = 1;
};

struct Replacement {
  TensorPtr tensor;
  // Whether it takes the place of a weight that is tied to this one too, and not of a trained copy alone.
  bool stays_tied = false;
};

// All are by the name of the model's tensor that they change.
struct Adapter {
  JsonObject config;
  std::filesystem::path folder;
  std::vector<std::filesystem::path> files;
  std::map<std::string, LowRankUpdate> updates;
  std::map<std::string, Replacement> replacements;
};

// Throws, naming it, for any variant of LoRA that merging would not reproduce.
Adapter open_adapter(const std::filesystem::path& folder, const std::string& model_type);

// The folders of a model and of its adapter, which is empty for none.
struct ModelFolders {
  std::filesystem::path model;
  std::filesystem::path adapter;
};

// Each name is a folder or a hub name, and `lora` may be empty. If `model` is an adapter, this finds its
// base.
ModelFolders resolve_model_and_adapter(const std::string& model, const std::string& revision,
                                       const std::string& lora, Fetch what);

}  // namespace lockstep
