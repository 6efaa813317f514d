#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/folder.h"

// All that the engine knows of models and checkpoints.
namespace lockstep {

struct ModelInfo {
  std::string family;  // As Hugging Face's model_type: "gptj", "mamba".
  int64_t layers = 0;
  int64_t width = 0;
  int64_t vocab = 0;
  int64_t max_positions = 0;  // 0 for a model with no limit.
  int64_t parameters = 0;     // A tied head counts once.
  // Attention's sizes over all ranks; 0 without attention.
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t rotary_dim = 0;
  int64_t mlp_width = 0;
  std::optional<int32_t> start_token;
  std::vector<int32_t> end_tokens;
  DType stored_dtype = DType::F32;
  Quantization stored_quantization = Quantization::None;
};

// One rank's part in a run.
struct ModelLayout {
  int rank = 0;
  int ranks = 1;
  Quantization quantization = Quantization::None;
  StepLimits limits;
  // A pipeline stage holds the layers split_evenly(layers, stages, stage), of which there is at least one.
  // Only the first embeds, and only the last has the head and logits.
  int stage = 0;
  int stages = 1;
  // A stand-in that calls every op as the model does, and is quick to make: only the stage's first layer,
  // with random weights.
  bool stand_in = false;
};

struct ModelNeeds {
  int64_t weight_bytes = 0;
  int64_t scratch_bytes = 0;
  // Over all layers; multiples of 256, and 0 where the family has no such cache.
  int64_t page_bytes = 0;  // Keys and values of kPageTokens tokens.
  int64_t slot_bytes = 0;  // Recurrent state of one sequence.
  Workload workload;
  // This rank's layer matrices, once for each use in a step, and its head: for tuning and for floors.
  std::vector<MatrixShape> layer_gemms;
  MatrixShape head_gemm;
};

// Page i begins at pages + i * page_bytes, and slot i at slots + i * slot_bytes.
struct Caches {
  std::byte* pages = nullptr;
  std::byte* slots = nullptr;
};

// One rank's weights and scratch memory, on a back end that outlives it.
class Model {
 public:
  virtual ~Model() = default;

  // Fills the first step.outputs rows of logits(). Its calls depend only on the step's counts.
  virtual void forward(Ops& ops, const Step& step, const Caches& caches) = 0;
  // fp32 [limits.outputs, this rank's share of the vocabulary].
  virtual Matrix logits() const = 0;
  // fp32 [limits.rows, width]: the whole residual stream at a stage's edges. All stages but the first read
  // their input in forward(), and all but the last leave their output there.
  virtual Matrix stage_input() const = 0;
  virtual Matrix stage_output() const = 0;
};

// A checkpoint whose config and tensor shapes have been checked, or a preset. No weight is read yet.
class ModelSource {
 public:
  virtual ~ModelSource() = default;

  virtual const ModelInfo& info() const = 0;
  // Where its files are, and its tokenizer's if it ships one. Empty for a preset.
  virtual std::filesystem::path folder() const = 0;
  // A hub name, for a layout that is known to ship no tokenizer; otherwise empty.
  virtual std::string default_tokenizer() const = 0;
  // Changes when the config or the weights do, but not when the folder moves. It reads the files.
  virtual std::string fingerprint(Coverage coverage) const = 0;
  // The same for the config alone, which fixes every shape.
  virtual std::string config_fingerprint() const = 0;

  // Throws, listing the counts that do work, unless the model can be split that many ways.
  virtual void check_rank_count(int ranks) const = 0;
  virtual ModelNeeds needs(const Backend& backend, const ModelLayout& layout) const = 0;
  // Takes all memory first, which is collective, then reads only this rank's slices.
  virtual std::unique_ptr<Model> load(Backend& backend, const ModelLayout& layout) const = 0;
};

// Sizes from FasterTransformer's run ini, for a folder of its weights that has no config.ini.
struct FallbackSizes {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t mlp_width = 0;
  int64_t vocab = 0;
  int64_t layers = 0;
  int64_t rotary_dim = 0;
  int32_t start_token = 0;
  int32_t end_token = 0;
};

struct OpenOptions {
  int ranks = 1;  // Where a folder holds several N-gpu folders, this one is preferred.
  std::optional<FallbackSizes> fallback_sizes;
};

// Throws if the folder holds several models, or one in several forms that would give different results. It
// may have to read their weights, so one rank should call it for all.
void require_one_model(const std::filesystem::path& folder, const OpenOptions& options);

std::unique_ptr<ModelSource> open_model(const std::filesystem::path& folder, const OpenOptions& options);

// Random weights in a published model's shape. `layers` above 0 shortens it.
std::unique_ptr<ModelSource> open_preset(const std::string& name, int64_t layers);

// Random weights in a few small models that between them call every op: for testing a device by itself.
std::vector<std::unique_ptr<ModelSource>> open_test_models();

// Random weights in a GPT-J of one layer with these head, MLP and vocabulary sizes: for its GEMM shapes.
std::unique_ptr<ModelSource> open_gptj_layer(const FallbackSizes& sizes);

}  // namespace lockstep
