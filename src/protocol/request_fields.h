#pragma once

#include "protocol/fields.h"

namespace lockstep {

// The fields of a request's body over their defaults. Throws an Error that names any that is unknown, wrong,
// or not for this kind of request.
Fields read_fields(const OrderedJson& body, Fields defaults, bool is_chat);

// Names the settings that the others make idle, or is empty.
std::string settings_without_effect(const Fields& fields);

}  // namespace lockstep
