#include "core/error.h"

#include <utf8proc.h>

#include <cerrno>
#include <system_error>

namespace lockstep {

void fail_errno(std::string_view action, std::string_view item) {
  const int code = errno;
  fail("cannot {} {}: {}", action, item, std::generic_category().message(code));
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t length = utf8proc_iterate(bytes, std::ssize(text), &code);
    const std::string_view category = utf8proc_category_string(code);
    if (length < 0 || (length == 1 && category == "Cc")) {
      shown += fmt::format("\\x{:02x}", bytes[0]);
    } else if (category == "Cc" || category == "Cf" || category == "Zl" || category == "Zp") {
      shown += fmt::format("\\u{:04x}", code);
    } else {
      shown += text.substr(0, length);
    }
    text.remove_prefix(length < 0 ? 1 : length);
  }
  return shown;
}

std::string shortened(std::string_view text, size_t longest) {
  if (text.size() <= longest) return std::string(text);
  size_t end = longest;
  while (end > longest - 3 && (text[end] & 0xc0) == 0x80) --end;  // Not within a character.
  return std::string(text.substr(0, end)) + "...";
}

std::string excerpt(std::string_view text) { return printable(shortened(text, 80)); }

}  // namespace lockstep
