#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "core/error.h"

// Lets a struct that holds strings or vectors go in a message. The one list serves writing and reading, and
// it does not compile unless it has a name for every member.
#define LOCKSTEP_WIRE_FIELDS(Type, ...)    \
  static auto wire_fields(Type& message) { \
    auto& [__VA_ARGS__] = message;         \
    return std::tie(__VA_ARGS__);          \
  }

// Messages between ranks, which all run the same build. A message is a plain value, such a struct, or a
// string, vector or optional of those.
namespace lockstep::wire {

// Calls move_bytes(pointer, count) for each piece of `value` in turn, which either reads it or fills it. A
// container's size comes first, so that one which is being filled can grow to it.
template <class Value, class MoveBytes>
void visit(Value& value, const MoveBytes& move_bytes) {
  if constexpr (std::is_trivially_copyable_v<Value>) {
    move_bytes(&value, sizeof(value));
  } else if constexpr (requires { wire_fields(value); }) {
    std::apply([&](auto&... fields) { (wire::visit(fields, move_bytes), ...); }, wire_fields(value));
  } else if constexpr (requires { value.has_value(); }) {
    bool present = value.has_value();
    wire::visit(present, move_bytes);
    if (present) wire::visit(value ? *value : value.emplace(), move_bytes);
  } else {
    size_t size = value.size();
    wire::visit(size, move_bytes);
    if (size != value.size()) value.resize(size);
    if constexpr (std::is_trivially_copyable_v<typename Value::value_type>) {
      if (size > 0) move_bytes(value.data(), size * sizeof(value[0]));
    } else {
      for (auto& item : value) wire::visit(item, move_bytes);
    }
  }
}

template <class Value>
std::string pack(const Value& value) {
  std::string message;
  // The cast is safe, since visit() changes nothing unless its function does.
  wire::visit(const_cast<Value&>(value),
              [&](const void* from, size_t bytes) { message.append(static_cast<const char*>(from), bytes); });
  return message;
}

template <class Value>
Value unpack(std::string_view message) {
  Value value{};
  wire::visit(value, [&](void* to, size_t bytes) {
    if (bytes > message.size())
      fail("a message from another rank is cut short; do all ranks run the same build?");
    std::memcpy(to, message.data(), bytes);
    message.remove_prefix(bytes);
  });
  return value;
}

}  // namespace lockstep::wire
