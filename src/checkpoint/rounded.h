#pragma once

#include <functional>

#include "checkpoint/tensor.h"

namespace lockstep {

// How much an error counts in each of these columns: finite, and not negative. Only the ratios matter.
using ColumnImportance = std::function<std::vector<float>(Range cols)>;

// The matrix in kOwnInt8 or kOwnInt4. Its groups begin at its first column, so a weight is rounded alike in
// whatever block it is read. `importance` is optional, and only int4 asks for it.
TensorPtr rounded(const TensorPtr& tensor, const QuantFormat& format, ColumnImportance importance = {});

}  // namespace lockstep
