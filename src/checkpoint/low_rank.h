#pragma once

#include "checkpoint/tensor.h"

namespace lockstep {

// base + factor * left * right, worked out in fp32 for each block that is read. `left` is [rows, rank] and
// `right` [rank, cols]. A value does not depend on the block that it is read in.
TensorPtr plus_low_rank(const TensorPtr& base, const TensorPtr& left, const TensorPtr& right, float factor);

}  // namespace lockstep
