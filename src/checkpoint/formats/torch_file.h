#pragma once

#include "checkpoint/tensor.h"

namespace lockstep {

// The tensors of a state dict that torch.save wrote as a ZIP archive.
TensorMap read_torch_file(const BytesPtr& file, const std::string& origin);

}  // namespace lockstep
