#pragma once

#include "protocol/fields.h"

namespace lockstep {

// These set Decoding::grammar from the fields of their names. Whether a schema can be enforced shows only
// when it is compiled.
void set_response_format(const OrderedJson& value, Fields& fields);
void set_structured_outputs(const OrderedJson& value, Fields& fields);

// vLLM's guided_json, guided_regex, guided_choice and guided_grammar. Returns whether `name` is one of them.
bool set_guided_field(const std::string& name, const OrderedJson& value, Fields& fields);

}  // namespace lockstep
