#pragma once

#include "checkpoint/tensor.h"

// Views of a tensor whose row, or column, i is order[i] of the original.
namespace lockstep {

using IndexOrder = std::shared_ptr<const std::vector<int32_t>>;

// For a quantized matrix, or a vector. Reading any block reads all rows.
TensorPtr with_rows_in(const IndexOrder& order, const TensorPtr& tensor);
// For a quantized matrix with no input scales. Reading any block reads all columns.
TensorPtr with_columns_in(const IndexOrder& order, const TensorPtr& tensor);

}  // namespace lockstep
