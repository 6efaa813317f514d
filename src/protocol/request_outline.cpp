#include "protocol/request_outline.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/json.h"
#include "core/lines.h"
#include "protocol/json_scan.h"

namespace lockstep {
namespace {

constexpr std::string_view kSpace = " \t\r";

// The string or number that `text` begins with, or nothing.
std::string leading_id(std::string_view text) {
  if (text.starts_with('"')) return canonical_string(leading_string(text));
  // A number must be seen to end: a line cut short within the id 123 is not the request with id 12.
  const size_t end = text.find_first_not_of("+-.0123456789eE");
  const bool whole = end != text.npos && std::string_view(",} \t\r").find(text[end]) != text.npos;
  return whole && Json::accept(text.substr(0, end)) ? std::string(text.substr(0, end)) : "";
}

// For a member that may stand in an envelope's body too.
void note_request_member(std::string_view key, std::string_view value, RequestOutline& outline) {
  if (key == R"("messages")") outline.has_messages = true;
  if (key == R"("metadata")" && value.starts_with('{')) outline.metadata = leading_object(value);
}

void note_member(std::string_view key, std::string_view value, RequestOutline& outline) {
  note_request_member(key, value, outline);
  if (key == R"("body")") {
    outline.has_body = true;
    if (value.starts_with('{'))
      leading_object(value, [&](std::string_view inner, std::string_view its_value) {
        note_request_member(inner, its_value, outline);
      });
  }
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
  leading_object(line,
                 [&](std::string_view key, std::string_view value) { note_member(key, value, outline); });
  return outline;
}

bool is_json_object(std::string_view line) {
  return trim(line, kSpace).starts_with('{') && line.find('\0') == line.npos && Json::accept(line);
}

}  // namespace lockstep
