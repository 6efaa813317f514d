#pragma once

#include <functional>

#include "checkpoint/tensor.h"

// Tensors made from others. They read nothing until they are read, and then only the block asked for.
namespace lockstep {

enum class Axis { Rows, Cols };

// In messages, `label` comes before the whole tensor's origin.
TensorPtr sliced(const TensorPtr& tensor, Axis axis, Range range, const std::string& label = "");
TensorPtr transposed(const TensorPtr& tensor);
// There is at least one part, and all agree on the other axis and on their quantization.
TensorPtr joined(const std::vector<TensorPtr>& parts, Axis axis);

// Applies `edit` to the fp32 values of each block that is read.
using BlockEdit = std::function<void(const Block& block, std::vector<float>& values)>;
TensorPtr edited(const TensorPtr& tensor, BlockEdit edit);

}  // namespace lockstep
