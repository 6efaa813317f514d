#pragma once

#include <exception>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace lockstep {

using Json = nlohmann::json;

inline constexpr int kMaxJsonDepth = 64;

// Throws an Error that begins with `what` for broken JSON, or for nesting deeper than kMaxJsonDepth.
Json parse_json(std::string_view text, std::string_view what);
Json read_json_file(const std::filesystem::path& path, int64_t max_bytes);

// The text of a Json::exception without its "[json.exception.<id>] ".
std::string_view reason_of(const std::exception& error);

// A short rendering of a value, for "found ..." in a message.
std::string describe(const Json& value);

// A JSON string literal. Bytes that are not UTF-8 become U+FFFD.
std::string quote_json(std::string_view text);

}  // namespace lockstep
