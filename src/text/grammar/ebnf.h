#pragma once

#include <functional>
#include <optional>
#include <string>

#include "text/grammar/languages.h"

namespace lockstep::grammar {

// An expression in XGrammar's EBNF. None stands for one that no text matches.
using Expression = std::optional<std::string>;

std::string string_literal(std::string_view text);
std::string character_class(const CharSet& characters);
// `item` is a rule's name or in parentheses, and `most` may be kUnbounded.
std::string repeated(const std::string& item, int64_t least, int64_t most);
Expression any_of(const std::vector<Expression>& options);

// Collects the rules of one grammar. Throws an Error once they pass a limit on their size.
class Rules {
 public:
  // A name for a rule that is defined later, so that rules can refer to each other.
  std::string reserve() { return "r" + std::to_string(count_++); }
  void define(const std::string& name, const std::string& body);
  // The name of a rule with this body.
  std::string add(const std::string& body);
  Expression add_texts(std::vector<std::string_view> texts);  // Matches each of them.
  // Matches the automaton's texts, each character as `spell` writes its class, and then `ending`.
  Expression add(const Automaton& automaton,
                 const std::function<std::string(const CharSet&)>& spell = character_class,
                 const std::string& ending = R"("")");

  std::string with_root(const std::string& body) const { return text_ + "root ::= " + body + "\n"; }

 private:
  std::string text_;
  std::map<std::string, std::string> names_;  // By body.
  int count_ = 0;
};

}  // namespace lockstep::grammar
