#pragma once

#include "core/error.h"
#include "core/json.h"
#include "engine/decoding/request.h"

namespace lockstep {

// These read a value in a request. Their Error says "must be ..., found ...", and so needs a name before it.
[[noreturn]] void expected(std::string_view kind, const OrderedJson& value);
int64_t whole(const OrderedJson& value);
float number(const OrderedJson& value);
bool truth(const OrderedJson& value);
const std::string& text_of(const OrderedJson& value);
Tokens token_list(const OrderedJson& value);

template <class Number>
Number within(Number value, Number lowest, Number highest) {
  if (!(value >= lowest && value <= highest)) fail("must be from {} to {}, found {}", lowest, highest, value);
  return value;
}

// Null if `object` lacks the key, or is no object.
const OrderedJson& member_of(const OrderedJson& object, const char* key);

// Calls `read`, and puts `name` before the text of its Error.
template <class Read>
decltype(auto) named(std::string_view name, const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    fail("{} {}", name, error.what());
  }
}

}  // namespace lockstep
