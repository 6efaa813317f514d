#pragma once

#include "text/grammar/languages.h"

namespace lockstep::grammar {

enum class RegexMatch {
  Whole,     // The regex must match all of the text.
  Anywhere,  // It must match some part, as for a schema's `pattern`.
};

// JavaScript, Python and Rust disagree on whether \d, \w and \s reach beyond ASCII.
enum class RegexReading {
  Narrow,  // The texts that match in all of them.
  Wide,    // The texts that match in any.
};

// Throws an Error that names what is broken or cannot be enforced, such as a back reference.
Language parse_regex(Languages& languages, std::string_view regex, RegexMatch match,
                     RegexReading reading = RegexReading::Narrow);

}  // namespace lockstep::grammar
