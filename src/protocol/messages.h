#pragma once

#include "core/json.h"

namespace lockstep {

// A request's `messages` as templates expect them: without keys whose value is null, with the arguments of
// earlier tool calls parsed, and with reasoning under each name that templates read. Throws an Error that
// names the message at fault.
OrderedJson messages_for_template(const OrderedJson& messages);

}  // namespace lockstep
