#include "protocol/json_scan.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/json.h"

namespace lockstep {

std::string_view past_space(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
}

std::string_view leading_string(std::string_view text) {
  size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return text.substr(0, end + 1);
}

std::string canonical_string(std::string_view string) {
  const Json value = Json::parse(string, nullptr, false);
  return value.is_string() ? value.dump() : "";
}

std::string_view leading_object(std::string_view text, const MemberVisitor& visit) {
  std::string_view rest = text;
  for (int64_t depth = 0; !rest.empty();) {
    const char first = rest[0];
    const std::string_view token = first == '"' ? leading_string(rest) : rest.substr(0, 1);
    rest.remove_prefix(token.size());
    if (first == '{' || first == '[') ++depth;
    if ((first == '}' || first == ']') && --depth == 0) break;
    rest = past_space(rest);
    if (visit && first == '"' && depth == 1 && rest.starts_with(':'))
      visit(token.find('\\') == token.npos ? std::string(token) : canonical_string(token),
            past_space(rest.substr(1)));
  }
  return text.substr(0, text.size() - rest.size());
}

}  // namespace lockstep
