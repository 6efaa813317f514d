#pragma once

#include "models/spec.h"

namespace lockstep {

// Sets the Int4Rule of each layer's matrices. docs/quantization.md gives the reasons.
void add_int4_rules(ModelSpec& model);

}  // namespace lockstep
