#pragma once

#include <filesystem>

#include "checkpoint/folder.h"
#include "checkpoint/json_object.h"
#include "models/model.h"

namespace lockstep {

// A checkpoint whose config and tensor shapes have been checked, or a preset. No weight is read yet.
class ModelSource {
 public:
  virtual ~ModelSource() = default;

  virtual const ModelInfo& info() const = 0;
  virtual const ModelSpec& spec() const = 0;
  // The folder with its files, and the one with its tokenizer if it ships one. Empty for a preset.
  virtual std::filesystem::path folder() const = 0;
  virtual std::filesystem::path tokenizer_folder() const = 0;
  // The Hugging Face Hub name of the tokenizer to use, for a layout that ships none; otherwise empty.
  virtual std::string default_tokenizer() const = 0;
  // Changes when the config or the weights do, but not when the folder moves. It reads the files.
  virtual std::string fingerprint(Coverage coverage) const = 0;
  // While it stays the same, so does the fingerprint. It reads no file.
  virtual std::string files_stamp() const = 0;
  // The fingerprint of the config alone, which fixes every shape.
  virtual std::string config_fingerprint() const = 0;

  // Throws, listing the counts that do work, unless the model can be split that many ways.
  virtual void check_rank_count(int ranks) const = 0;
  virtual ModelNeeds needs(const Backend& backend, const ModelLayout& layout) const = 0;
  // Collective. Allocates all of the model's memory first, then reads only this rank's slices of the weights.
  virtual std::unique_ptr<Model> load(Backend& backend, const ModelLayout& layout) const = 0;
};

struct OpenOptions {
  int ranks = 1;  // Where a folder holds several N-gpu folders, this one is preferred.
  std::optional<JsonObject> fallback_config;  // For a folder that does not record its own.
  std::filesystem::path adapter;              // The folder of a LoRA adapter to merge, if any.
};

// Throws if the folder holds several models, or one in several forms that would give different results. It
// may have to read their weights, so one rank should call it for all.
void require_one_model(const std::filesystem::path& folder, const OpenOptions& options);

std::unique_ptr<ModelSource> open_model(const std::filesystem::path& folder, const OpenOptions& options);

// Whether the folder's config.json is what describes its model, so that open_config() can stand for
// open_model().
bool is_described_by_config(const std::filesystem::path& folder);
// For planning: the folder's model with random weights, whether or not it holds its own.
std::unique_ptr<ModelSource> open_config(const std::filesystem::path& folder,
                                         const std::filesystem::path& adapter);

// Random weights in a published model's shape. `layers` above 0 shortens it.
std::unique_ptr<ModelSource> open_preset(const std::string& name, int64_t layers);

// Random weights in a few small models that between them call every op: for testing a device by itself.
std::vector<std::unique_ptr<ModelSource>> open_test_models();

// Random weights in the model that this config.json describes.
std::unique_ptr<ModelSource> open_random_model(const JsonObject& config);

}  // namespace lockstep
