#pragma once

#include "checkpoint/json_object.h"

namespace lockstep {

// Translates a config.json of the original Mamba code (state-spaces/mamba) into Hugging Face's keys. Throws
// for options that have no equivalent there, such as attention layers.
JsonObject translate_original_mamba(const JsonObject& original);

}  // namespace lockstep
