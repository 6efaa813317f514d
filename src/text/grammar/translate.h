#pragma once

#include <set>

#include "text/grammar/spec.h"
#include "text/tokenizer.h"

namespace lockstep::grammar {

// A spec as whole grammars in XGrammar's EBNF. They are kept apart because a user's own has names of its own.
struct Translation {
  std::string lead;    // What comes first, or empty.
  std::string answer;  // One of this and the next may be empty.
  std::string calls;
  std::set<std::string> unknown_keys;  // In its schemas.
};

// Throws an Error for a spec that is broken, too large or cannot be enforced.
Translation translate(const GrammarSpec& spec, const Tokenizer& tokenizer);

}  // namespace lockstep::grammar
