#pragma once

#include <filesystem>
#include <optional>

#include "core/dtype.h"
#include "core/quantize.h"

namespace lockstep {

struct ConvertOptions {
  std::filesystem::path source;      // A folder in any supported layout.
  std::filesystem::path adapter;     // The folder of a LoRA adapter to merge, if any.
  std::filesystem::path output_dir;  // The shards go to output_dir/<ranks>-gpu.
  int ranks = 1;
  std::optional<DType> dtype;                      // Of matrices. Unset: each stays as it is stored.
  Quantization quantization = Quantization::None;  // Int8 or Int4. None: as the source is stored.
  bool overwrite = false;
  std::optional<std::filesystem::path> tokenizer;  // A folder. Unset: the source's.
  std::string tokenizer_name;                      // As the user gave it, for messages.
};

// Logs its progress. Until it returns, the target holds what it held before, or no checkpoint.
void convert_checkpoint(const ConvertOptions& options);

}  // namespace lockstep
