#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::grammar {

// A regex for a schema's string `format`. All that it matches is valid in that format, and it may leave out
// rare spellings, such as a leap second. None for a format that is not known.
std::optional<std::string> regex_of_format(std::string_view name);

// Whether the format is one that any text satisfies, such as Pydantic's "password".
bool is_free_format(std::string_view name);

}  // namespace lockstep::grammar
