#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "models/caches.h"

namespace lockstep {

struct ModelInfo {
  std::string family;  // As Hugging Face's model_type: "gptj", "mamba".
  int64_t layers = 0;
  int64_t width = 0;
  int64_t vocab = 0;
  int64_t max_positions = 0;  // 0 for a model with no limit.
  int64_t parameters = 0;     // A tied head counts once.
  PerCache<bool> caches;      // The kinds that the whole model uses, over all stages.
  int64_t window = 0;         // Of the layers in CacheKind::Window, which all have the same.
  int64_t short_length = 0;   // As Rotary::short_length.
  std::optional<int32_t> start_token;
  std::vector<int32_t> end_tokens;
  DType stored_dtype = DType::F32;
  std::string stored_quantization = "none";  // As in Checkpoint.
  bool overflows_fp16 = false;

  bool has_attention() const { return caches[CacheKind::Pages] || caches[CacheKind::Window]; }
  // What a back end goes by where no type is asked for.
  DType native_dtype() const { return overflows_fp16 ? DType::BF16 : stored_dtype; }
  // For people and for records.
  std::string quantization_under(Quantization asked) const {
    return asked == Quantization::None ? stored_quantization : std::string(name_of(asked));
  }
};

// One rank's part in a run.
struct ModelLayout {
  int rank = 0;
  int ranks = 1;
  Quantization quantization = Quantization::None;  // None leaves the weights as they are stored.
  StepLimits limits;
  // A pipeline stage holds the layers split_evenly(layers, stages, stage), of which there is at least one.
  // Only the first embeds, and only the last has the head and logits.
  int stage = 0;
  int stages = 1;
  // A stand-in that calls every op as the model does, and is quick to make: only the stage's first layer of
  // each kind, with random weights.
  bool stand_in = false;
};

// What that part of a model needs of its device.
struct ModelNeeds {
  int64_t weight_bytes = 0;
  int64_t scratch_bytes = 0;
  PerCache<int64_t> block_bytes;  // Multiples of 256; 0 where no layer of this stage is in the group.
  Workload workload;
  // This rank's layer matrices, once for each use in a step, and its head: for tuning and for rooflines.
  std::vector<MatrixShape> layer_gemms;
  MatrixShape head_gemm;
  std::vector<MixtureShape> layer_mixtures;  // Likewise its experts, which are not among layer_gemms.
};

}  // namespace lockstep
