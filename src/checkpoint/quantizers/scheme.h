#pragma once

#include "checkpoint/folder.h"
#include "checkpoint/json_object.h"
#include "core/quantize.h"

// What a config's quantization_config says of the checkpoint's tensors.
namespace lockstep {

enum class Packing {
  Awq,     // qweight [inputs, outputs / 8]
  Gptq,    // qweight [inputs / 8 or 4, outputs], and zero points that are stored as 1 less.
  GptqV2,  // The same, with zero points as they are.
  ByRow,   // weight_packed or weight, [outputs, ...]: compressed-tensors and FP8.
  Mxfp4,   // weight_blocks [outputs, inputs / 32, 16], of experts only.
};

// The weights that share a scale. 0 stands for all of that axis.
struct ScaleBlock {
  int64_t rows = 1;
  int64_t cols = 0;
};

struct QuantScheme {
  std::string name;  // As people know it: "awq", "gptq", "compressed-tensors", "fp8", "mxfp4".
  Packing packing = Packing::ByRow;
  // All that the config mentions. Which modules are quantized, and with which of these, their tensors show.
  std::vector<ScaleBlock> blocks;
  QuantFormat usual;  // Of the layers' matrices, for a plan that has no tensors to look at.
};

// Unset for an unquantized model. Throws, naming it, for a format that Lockstep does not read.
std::optional<QuantScheme> read_quant_scheme(const JsonObject& model_config);

}  // namespace lockstep
