#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace lockstep {

// A failure that the user can act on. Its text names the item, what was expected and what was found.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A mistake on the command line: exit status 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::vformat(format, fmt::make_format_args(args...)));
}

template <class... Args>
[[noreturn]] void fail_usage(fmt::format_string<Args...> format, Args&&... args) {
  throw UsageError(fmt::vformat(format, fmt::make_format_args(args...)));
}

// Throws "cannot <action> <item>: <errno's text>".
[[noreturn]] void fail_errno(std::string_view action, std::string_view item);

// Writes as \xNN or \uNNNN what a terminal would obey or hide: control and format characters, and bytes that
// are not UTF-8.
std::string printable(std::string_view text);

// A text of more than `longest` bytes, which is at least 3, is cut between characters and gets "...".
std::string shortened(std::string_view text, size_t longest);

// Text from a user's file, made printable and short enough for a one-line message.
std::string excerpt(std::string_view text);

}  // namespace lockstep
