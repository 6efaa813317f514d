#pragma once

#include "checkpoint/tensor.h"

namespace lockstep {

// An array in NumPy's .npy format. A two-byte void type counts as bf16, which is how JAX saves it. `header`
// and `data` are the same file, given twice so that reading the header need not set off a ZIP's CRC check.
TensorPtr read_npy(const Bytes& header, const BytesPtr& data, const std::string& origin);

}  // namespace lockstep
