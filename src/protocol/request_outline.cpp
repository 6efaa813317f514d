#include "protocol/request_outline.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/json.h"
#include "core/lines.h"

namespace lockstep {
namespace {

constexpr std::string_view kSpace = " \t\r";

// The string that `text` begins with, quotes included; all of `text` if the string never ends.
std::string_view leading_string(std::string_view text) {
  size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return text.substr(0, end + 1);
}

// Respells a quoted JSON string, so that equal strings match however they were escaped. Empty if invalid.
std::string canonical(std::string_view string) {
  const Json value = Json::parse(string, nullptr, false);
  return value.is_string() ? value.dump() : "";
}

// The string or number that `text` begins with, or nothing.
std::string leading_id(std::string_view text) {
  if (text.starts_with('"')) return canonical(leading_string(text));
  // A number must be seen to end: a line cut short within the id 123 is not the request with id 12.
  const size_t end = text.find_first_not_of("+-.0123456789eE");
  const bool whole = end != text.npos && std::string_view(",} \t\r").find(text[end]) != text.npos;
  return whole && Json::accept(text.substr(0, end)) ? std::string(text.substr(0, end)) : "";
}

void note_member(std::string_view written_key, std::string_view value, RequestOutline& outline) {
  const std::string key =
      written_key.find('\\') == written_key.npos ? std::string(written_key) : canonical(written_key);
  if (key == R"("body")") outline.has_body = true;
  if (key == R"("method")" || key == R"("url")") outline.has_route = true;
  if (key == R"("prompt")") outline.has_prompt = true;
  if (key != R"("custom_id")") return;
  outline.custom_id = leading_id(value);
  outline.has_unreadable_id = outline.custom_id.empty() && !value.starts_with("null");
}

}  // namespace

RequestOutline outline_request(std::string_view line) {
  RequestOutline outline;
  line.remove_prefix(std::min(line.find('{'), line.size()));
  for (int64_t depth = 0; !line.empty();) {
    const char first = line[0];
    const std::string_view token = first == '"' ? leading_string(line) : line.substr(0, 1);
    line = trim(line.substr(token.size()), kSpace);
    if (first == '{' || first == '[') ++depth;
    if ((first == '}' || first == ']') && --depth == 0) break;
    if (first == '"' && depth == 1 && line.starts_with(':'))
      note_member(token, trim(line.substr(1), kSpace), outline);
  }
  return outline;
}

bool is_json_object(std::string_view line) {
  return trim(line, kSpace).starts_with('{') && line.find('\0') == line.npos && Json::accept(line);
}

}  // namespace lockstep
