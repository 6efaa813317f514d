#include "text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <string>

#include "core/error.h"
#include "text/pattern_syntax.h"

namespace lockstep::text {
namespace {

std::string error_text(int code) {
  PCRE2_UCHAR message[200];
  pcre2_get_error_message(code, message, std::size(message));
  return reinterpret_cast<const char*>(message);
}

}  // namespace

Pattern::Pattern(std::string_view source, std::string_view shown, uint32_t options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                   options | PCRE2_UTF, &error, &offset, nullptr);
  if (code == nullptr) fail("the pattern '{}' is not supported: {}", excerpt(shown), error_text(error));
  code_.reset(code, pcre2_code_free);
  uint32_t matches_empty = 0;
  pcre2_pattern_info(code, PCRE2_INFO_MATCHEMPTY, &matches_empty);
  if (matches_empty != 0) fail("the pattern '{}' is not supported: it can match empty text", excerpt(shown));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Where this fails, pcre2_match() interprets.
}

Pattern Pattern::regex(std::string_view expression) {
  return {for_pcre2(expression), expression, PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C};
}

Pattern Pattern::literal(std::string_view text) { return {text, text, PCRE2_LITERAL}; }

std::optional<Range> Pattern::find(std::string_view text, int64_t from) const {
  if (from == std::ssize(text)) return std::nullopt;
  thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int status =
      pcre2_match(static_cast<const pcre2_code*>(code_.get()), reinterpret_cast<PCRE2_SPTR>(text.data()),
                  text.size(), from, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) fail("the tokenizer's pattern cannot split this text: {}", error_text(status));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  return Range{static_cast<int64_t>(bounds[0]), static_cast<int64_t>(bounds[1])};
}

}  // namespace lockstep::text
