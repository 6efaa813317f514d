#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "text/grammar/char_set.h"

namespace lockstep::grammar {

inline constexpr int64_t kUnbounded = INT64_MAX;
inline constexpr int kMostStates = 4096;

// A deterministic automaton. It starts in state 0, and every state can reach one that accepts. So one that
// matches no text has no states.
struct AutomatonState {
  bool accepts = false;
  std::map<int, CharSet> edges;  // By the state that they lead to.
};
using Automaton = std::vector<AutomatonState>;

// Leaves out the states from which none that accepts can be reached.
Automaton without_dead_ends(Automaton states);

// A set of texts, as a number that has meaning within the Languages that gave it.
using Language = int;

// Regular expressions that can also be intersected and negated, which a schema needs for a string with both
// a pattern and a length, or for "any key but these". An automaton's states are Brzozowski derivatives: what
// may still follow after some characters. Equal expressions get equal numbers, which keeps those finite.
//
// All work is counted, and an Error is thrown once it passes a limit.
class Languages {
 public:
  static constexpr Language kNothing = 0;
  static constexpr Language kEmptyText = 1;
  static constexpr Language kAnything = 2;

  Languages();

  Language one_of(const CharSet& characters);
  Language literal(std::string_view text);
  Language sequence(Language first, Language second);
  Language repeat(Language item, int64_t least, int64_t most);
  Language either(const std::vector<Language>& options);
  Language both(const std::vector<Language>& conditions);
  Language all_but(Language excluded);

  bool matches(Language language, std::string_view text);
  Automaton automaton(Language language);  // Throws for one of more than kMostStates.

 private:
  enum class Kind { Characters, Sequence, Repeat, Either, Both, Not };
  struct Expression {
    Kind kind;
    std::vector<Language> parts;
    CharSet characters;
    int64_t least = 0;
    int64_t most = 0;
    bool has_empty_text = false;
    auto operator<=>(const Expression&) const = default;
  };

  Language number(Expression expression);
  Language combine(Kind kind, const std::vector<Language>& parts);
  bool has_empty_text(Language language) const { return expressions_[language]->has_empty_text; }
  Language after(Language language, char32_t character);
  Language derive(const Expression& expression, char32_t character);
  // Adds each character at which after(language, character) may differ from that for the one before it.
  void add_boundaries(Language language, std::vector<char32_t>& boundaries);
  void count_work(size_t steps);

  std::map<Expression, Language> numbers_;
  std::vector<const Expression*> expressions_;  // By number.
  std::map<std::pair<Language, char32_t>, Language> derivatives_;
  size_t work_ = 0;
};

}  // namespace lockstep::grammar
