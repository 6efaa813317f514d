#pragma once

#include "checkpoint/json_object.h"

namespace lockstep {

// The Hugging Face config that means the same as a state-spaces one. Throws for options that have no such
// meaning, such as attention layers.
JsonObject translate_original_mamba(const JsonObject& original);

}  // namespace lockstep
