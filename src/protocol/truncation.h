#pragma once

#include "protocol/fields.h"
#include "protocol/label.h"

namespace lockstep {

// Applies truncate_prompt_tokens, of which -1 keeps `room` tokens. Returns whether any were dropped, and then
// adds a warning to the label.
bool truncate_prompt(Tokens& prompt, const Fields& fields, int64_t room, Label& label);

}  // namespace lockstep
