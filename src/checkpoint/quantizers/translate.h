#pragma once

#include "checkpoint/checkpoint.h"

namespace lockstep {

// Replaces the tensors of each quantized module by one, under the name of its unquantized weight.
void translate_quantized_modules(Checkpoint& checkpoint);

}  // namespace lockstep
