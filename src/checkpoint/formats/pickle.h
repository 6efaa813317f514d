#pragma once

#include <string_view>

#include "checkpoint/tensor.h"

namespace lockstep {

inline constexpr int64_t kMaxPickleBytes = 2'000'000;

// A tensor as torch.save records it: a strided view of a storage, which is a flat array in the archive's
// member data/<storage_key>. Offset and strides count elements.
struct PickledTensor {
  std::string storage_type;  // "FloatStorage"
  std::string storage_key;
  int64_t storage_elements = 0;
  int64_t offset = 0;
  Shape shape;
  Shape strides;
};

// Reads a pickled map from names to tensors. It knows only the opcodes and globals that such a map needs,
// and runs nothing; any other is an Error.
std::map<std::string, PickledTensor> parse_state_dict(std::string_view pickle, const std::string& origin);

}  // namespace lockstep
