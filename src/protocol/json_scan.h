#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace lockstep {

std::string_view past_space(std::string_view text);

// The string that `text` begins with, quotes included; all of `text` if the string never ends.
std::string_view leading_string(std::string_view text);

// Respells a quoted JSON string, so that equal strings match however they were escaped. Empty if invalid.
std::string canonical_string(std::string_view string);

// `key` is quoted, as canonical_string() spells it. `value` is the text from the member's value on.
using MemberVisitor = std::function<void(std::string_view key, std::string_view value)>;

// The object that `text` begins with, as it is written; all of `text` if it never ends. This only counts
// brackets, so it also works on what is not valid JSON.
std::string_view leading_object(std::string_view text, const MemberVisitor& visit = nullptr);

}  // namespace lockstep
