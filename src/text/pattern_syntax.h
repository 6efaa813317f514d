#pragma once

#include <string>
#include <string_view>

namespace lockstep::text {

// Tokenizer files hold regular expressions for Oniguruma. This respells one for PCRE2, and throws an Error
// for syntax that PCRE2 would take in another sense.
std::string for_pcre2(std::string_view expression);

}  // namespace lockstep::text
