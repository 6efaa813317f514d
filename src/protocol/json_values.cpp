#include "protocol/json_values.h"

#include <cmath>
#include <nlohmann/json.hpp>

namespace lockstep {

void expected(std::string_view kind, const OrderedJson& value) {
  fail("must be {}, found {}", kind, describe(value));
}

// Data frames write whole numbers as 16.0.
int64_t whole(const OrderedJson& value) {
  if (!value.is_number() || std::abs(value.get<double>()) > 0x1p53 ||
      value.get<double>() != std::trunc(value.get<double>())) {
    expected("a whole number", value);
  }
  return value.get<int64_t>();
}

float number(const OrderedJson& value) {
  if (!value.is_number()) expected("a number", value);
  // An infinity, which only the C++ library can pass, is left to the field's range.
  if (std::isfinite(value.get<double>()) && std::abs(value.get<double>()) > 1e30) expected("a number", value);
  return value.get<float>();
}

bool truth(const OrderedJson& value) {
  if (!value.is_boolean()) expected("true or false", value);
  return value.get<bool>();
}

const std::string& text_of(const OrderedJson& value) {
  if (!value.is_string()) expected("a text", value);
  return value.get_ref<const std::string&>();
}

Tokens token_list(const OrderedJson& value) {
  if (!value.is_array()) expected("a list of token ids", value);
  Tokens tokens;
  tokens.reserve(value.size());
  for (const OrderedJson& entry : value) {
    if (!entry.is_number() || std::abs(entry.get<double>()) > INT32_MAX ||
        entry.get<double>() != std::trunc(entry.get<double>())) {
      fail("must hold token ids, found {} among them", describe(entry));
    }
    tokens.push_back(entry.get<int32_t>());
  }
  return tokens;
}

const OrderedJson& member_of(const OrderedJson& object, const char* key) {
  static const OrderedJson kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

}  // namespace lockstep
