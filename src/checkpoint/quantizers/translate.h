#pragma once

#include "checkpoint/checkpoint.h"

namespace lockstep {

bool has_quantized_modules(const TensorMap& tensors);

// Replaces the tensors of each quantized module by one, under the name of its unquantized weight.
void translate_quantized_modules(Checkpoint& checkpoint);

}  // namespace lockstep
