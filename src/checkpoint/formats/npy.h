#pragma once

#include "checkpoint/tensor.h"

namespace lockstep {

// An array in NumPy's .npy format. A two-byte void type counts as bf16, which is how JAX saves it. The header
// comes from `header`, which holds the same bytes as `data`.
TensorPtr read_npy(const Bytes& header, const BytesPtr& data, const std::string& origin);

}  // namespace lockstep
