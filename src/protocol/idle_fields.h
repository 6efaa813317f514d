#pragma once

#include "core/json.h"

namespace lockstep {

// Whether this is a field of OpenAI's or vLLM's that Lockstep does not act on. Some only concern a hosted
// service, and may have any value. For the others, this throws an Error unless the value asks for nothing.
bool is_idle_field(const std::string& name, const OrderedJson& value);

}  // namespace lockstep
