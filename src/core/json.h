#pragma once

#include <exception>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace lockstep {

using Json = nlohmann::json;  // Sorts its keys, so equal values give equal text.
// Keeps its keys in the order given, but finds one by looking through them all.
using OrderedJson = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 64;

// Throws an Error that begins with `what` for broken JSON, or for nesting deeper than kMaxJsonDepth.
Json parse_json(std::string_view text, std::string_view what);
OrderedJson parse_ordered_json(std::string_view text, std::string_view what);
Json read_json_file(const std::filesystem::path& path, int64_t max_bytes);

// The text of a Json::exception without its "[json.exception.<id>] ".
std::string_view reason_of(const std::exception& error);

// Compact, or over many lines if `indent` is 0 or more. Bytes that are not UTF-8 become U+FFFD.
std::string json_text(const Json& value, int indent = -1);
std::string json_text(const OrderedJson& value, int indent = -1);

// An empty object. An ordered one copies its values when it grows, and they can be large.
OrderedJson object_with_room(size_t keys = 8);

// A short rendering of a value, for "found ..." in a message.
std::string describe(const Json& value);
std::string describe(const OrderedJson& value);

// As json_text, on one line, with a space after each comma and colon, and no newline.
std::string json_line(const OrderedJson& value);

}  // namespace lockstep
