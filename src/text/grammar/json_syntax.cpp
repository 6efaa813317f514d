#include "text/grammar/json_syntax.h"

#include <fmt/format.h>

namespace lockstep::grammar {
namespace {

constexpr const char* kQuote = R"("\"")";
constexpr const char* kEscape =
    R"("\\" (["\\/bfnrt] | "u" ([0-9a-cA-Ce-fE-F] [0-9a-fA-F] | [dD] [0-7]) [0-9a-fA-F] [0-9a-fA-F] | )"
    R"("u" [dD] [89abAB] [0-9a-fA-F] [0-9a-fA-F] "\\u" [dD] [c-fC-F] [0-9a-fA-F] [0-9a-fA-F]))";
constexpr std::pair<char, char> kShortEscapes[] = {{'"', '"'},  {'\\', '\\'}, {'\b', 'b'}, {'\f', 'f'},
                                                   {'\n', 'n'}, {'\r', 'r'},  {'\t', 't'}};

CharSet unescaped() { return ~CharSet{{0, 0x1f}, {'"', '"'}, {'\\', '\\'}}; }

// Those that spell_in_string() can write.
CharSet writable() {
  CharSet characters = unescaped();
  for (const auto& escape : kShortEscapes) characters = characters | CharSet::of(escape.first);
  return characters;
}

std::string spell_in_string(const CharSet& characters) {
  CharSet letters;
  for (const auto& [character, letter] : kShortEscapes) {
    if (characters.contains(character)) letters = letters | CharSet::of(letter);
  }
  if (letters.empty()) return character_class(characters);
  const std::string escaped = R"("\\" )" + character_class(letters);
  const CharSet plain = characters & unescaped();
  return plain.empty() ? escaped : fmt::format("({} | {})", character_class(plain), escaped);
}

}  // namespace

JsonSyntax::JsonSyntax(Rules& rules, Languages& languages, bool compact)
    : rules_(rules),
      languages_(languages),
      inner_space_(compact ? R"("")" : rules.add(R"("" | " " | "\n" [ \t]{0,40})")),
      comma_(compact ? R"(", ")" : R"("," )" + inner_space_),
      colon_(compact ? R"(": ")" : R"(":" " "?)") {}

std::string JsonSyntax::any_value() {
  if (!any_value_.empty()) return any_value_;
  any_value_ = rules_.reserve();
  rules_.define(any_value_,
                any_of({object({.further = member(string().value(), any_value_)}),
                        array({.further = any_value_}), string(), number(), R"("true" | "false" | "null")"})
                    .value());
  return any_value_;
}

std::string JsonSyntax::integer() { return rules_.add(R"("0" | "-"? [1-9] [0-9]{0,39})"); }

std::string JsonSyntax::number() {
  return rules_.add(R"("-"? ("0" | [1-9] [0-9]{0,39}) ("." [0-9]{1,40})? ([eE] [+\-]? [0-9]{1,2})?)");
}

Expression JsonSyntax::string(int64_t shortest, int64_t longest) {
  if (shortest > longest) return std::nullopt;
  const std::string plain = character_class(unescaped());
  const std::string escape = rules_.add(kEscape);
  if (shortest > 0 || longest != kUnbounded) {
    const std::string character = rules_.add(plain + " | " + escape);
    return rules_.add(fmt::format("{0} {1} {0}", kQuote, repeated(character, shortest, longest)));
  }
  if (rest_of_string_.empty()) {
    rest_of_string_ = rules_.reserve();
    // The lookahead lists what can follow a string. With it, XGrammar settles nearly every token once for
    // the grammar, rather than at each step.
    rules_.define(rest_of_string_, fmt::format(R"({0} | {1} {3} | {2} {3} (=[ \n,:}}\]]))", kQuote, plain,
                                               escape, rest_of_string_));
  }
  return fmt::format("{} {}", kQuote, rest_of_string_);
}

Expression JsonSyntax::string_in(Language language) {
  if (const auto known = strings_.find(language); known != strings_.end()) return known->second;
  const Language can_be_written = languages_.repeat(languages_.one_of(writable()), 0, kUnbounded);
  const Expression rest =
      rules_.add(languages_.automaton(languages_.both({language, can_be_written})), spell_in_string, kQuote);
  return strings_[language] = rest ? Expression(fmt::format("{} {}", kQuote, *rest)) : std::nullopt;
}

std::string JsonSyntax::member(const std::string& key, const std::string& value) const {
  return fmt::format("{} {} {}", key, colon_, value);
}

// Works from the last entry to the first. rests[count] matches all that may follow once `count` things are
// written; counts from `top` on are alike, and share rests[top].
Expression JsonSyntax::list(std::string_view open, const ListShape& shape, std::string_view close) {
  if (shape.least > shape.most) return std::nullopt;
  const int64_t entries = std::ssize(shape.entries);
  const bool most_counts = shape.most != kUnbounded && (shape.further || shape.most < entries);
  const int64_t top = std::min(entries, std::max<int64_t>(most_counts ? shape.most : shape.least, 1));
  const auto lead = [&](int64_t count) { return count == 0 ? inner_space_ : comma_; };
  const auto end = [&](int64_t count) -> Expression {
    if (count < shape.least) return std::nullopt;
    return count == 0 ? string_literal(close) : inner_space_ + " " + string_literal(close);
  };
  const auto further = [&](int64_t count) -> Expression {
    if (!shape.further || count >= shape.most) return std::nullopt;
    const std::string more =
        repeated(rules_.add(comma_ + " " + *shape.further), std::max<int64_t>(shape.least - count - 1, 0),
                 shape.most == kUnbounded ? kUnbounded : shape.most - count - 1);
    return fmt::format("{} {} {} {} {}", lead(count), *shape.further, more, inner_space_,
                       string_literal(close));
  };
  const auto as_rule = [&](const Expression& body) {
    return body ? Expression(rules_.add(*body)) : std::nullopt;
  };
  // In an array, an entry's position is also the count before it.
  const auto fewest_before = [&](int64_t entry) { return shape.positional ? std::min(entry, top) : 0; };

  std::vector<Expression> rests(top + 1);
  for (int64_t count = fewest_before(entries); count <= top; ++count)
    rests[count] = as_rule(any_of({end(count), further(count)}));
  for (int64_t index = entries - 1; index >= 0; --index) {
    const ListEntry& entry = shape.entries[index];
    for (int64_t count = fewest_before(index); count <= std::min(index, top); ++count) {
      const Expression& next = rests[std::min(count + 1, top)];
      Expression written;
      if (next && count < shape.most) written = fmt::format("{} {} {}", lead(count), entry.expression, *next);
      const Expression left_out = entry.required     ? std::nullopt
                                  : shape.positional ? end(count)
                                                     : rests[count];
      rests[count] = as_rule(any_of({written, left_out}));
    }
  }
  return rests[0] ? Expression(rules_.add(string_literal(open) + " " + *rests[0])) : std::nullopt;
}

}  // namespace lockstep::grammar
