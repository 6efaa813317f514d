#include "text/pattern_syntax.h"

#include "core/error.h"

namespace lockstep::text {
namespace {

// An escape with its braces, a class such as [:alpha:], a count such as {1,3}, or else one byte.
std::string_view first_unit(std::string_view rest, bool in_class) {
  const auto through = [&](size_t last) { return rest.substr(0, last + 1); };
  if (rest[0] == '\\') {
    const size_t close = rest.size() > 2 && rest[2] == '{' ? rest.find('}') : rest.npos;
    const bool has_braces = close != rest.npos && std::string_view("pPxo").find(rest[1]) != rest.npos;
    return through(has_braces ? close : 1);
  }
  if (in_class && rest.starts_with("[:")) {
    const size_t end = rest.find_first_not_of("^abcdefghijklmnopqrstuvwxyz", 2);
    if (end != rest.npos && rest.substr(end).starts_with(":]")) return through(end + 1);
  }
  if (!in_class && rest[0] == '{') {
    const size_t end = rest.find_first_not_of("0123456789,", 1);
    if (end != rest.npos && rest[end] == '}') return through(end);
  }
  return through(0);
}

// PCRE2's \s also takes U+180E.
std::string_view respelled(std::string_view unit) {
  return unit == "\\s" ? "\\p{White_Space}" : unit == "\\S" ? "\\P{White_Space}" : unit;
}

}  // namespace

std::string for_pcre2(std::string_view expression) {
  const auto refuse_if = [&](bool found, const char* syntax) {
    if (found) fail("the pattern '{}' is not supported: it has {}", excerpt(expression), syntax);
  };
  std::string result;
  int depth = 0;  // Of character classes.
  std::string_view previous;
  for (std::string_view rest = expression; !rest.empty();) {
    std::string_view unit = first_unit(rest, depth > 0);
    if (depth == 0 && rest.starts_with("[^")) unit = rest.substr(0, 2);
    rest.remove_prefix(unit.size());
    refuse_if(unit == "\\h" || unit == "\\H", "\\h or \\H");
    refuse_if(unit.size() > 1 && unit[0] == '{' && rest.starts_with('+'), "a + after a count in braces");
    refuse_if(depth > 0 && unit == "&" && rest.starts_with('&'), "an intersection of classes");

    const bool opens = unit == "[" || unit == "[^";
    const bool first_in_class = previous == "[" || previous == "[^";
    const bool closes = unit == "]" && depth > 0 && !first_in_class;
    if (closes) --depth;
    // A class in a class, as in BLOOM's pattern, adds its members. PCRE2 would end the outer at the first ].
    if ((opens || closes) && depth > 0) {
      refuse_if(opens && rest.starts_with('^'), "a negated class in a class");
      refuse_if(previous == "-" || rest.starts_with('-'), "a - next to a bracket of a class in a class");
    } else {
      if (depth > 0 && (unit == "]" || unit == "^")) result += '\\';
      result += respelled(unit);
    }
    if (opens) ++depth;
    previous = unit;
  }
  return result;
}

}  // namespace lockstep::text
