#include "text/grammar/json_syntax.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "text/grammar/alphabet.h"

namespace lockstep::grammar {
namespace {

constexpr int64_t kMostOptionalEntries = 500;
constexpr int64_t kMostCountedPlaces = 100'000;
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

Expression JsonSyntax::one_of(const std::vector<const OrderedJson*>& values) {
  std::vector<std::string> texts;
  texts.reserve(values.size());
  for (const OrderedJson* each : values) texts.push_back(json_line(*each));
  return rules_.add_texts({texts.begin(), texts.end()});
}

std::string JsonSyntax::integer() { return rules_.add(R"("0" | "-"? [1-9] [0-9]{0,39})"); }

std::string JsonSyntax::number() {
  return rules_.add(R"("-"? ("0" | [1-9] [0-9]{0,39}) ("." [0-9]{1,40})? ([eE] [+\-]? [0-9]{1,2})?)");
}

Expression JsonSyntax::string(int64_t shortest, int64_t longest) {
  if (shortest > longest) return std::nullopt;
  if (shortest > 0 || longest != kUnbounded)
    return rules_.add(fmt::format("{0} {1} {0}", kQuote, repeated(kCountedCharacter, shortest, longest)));
  if (rest_of_string_.empty()) {
    rest_of_string_ = rules_.reserve();
    // The lookahead lists what can follow a string. With it, XGrammar settles nearly every token once for
    // the grammar, rather than at each step.
    rules_.define(
        rest_of_string_,
        fmt::format(R"({0} | {1} {3} | {2} {3} (=[ \n,:}}\]]))", kQuote, character_class(unescaped()),
                    rules_.add(fmt::format("{} | {}", kEscape, kSharedStandIn)), rest_of_string_));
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

// Works from the last entry to the first. rests[count] is what may follow once `count` things are written;
// counts from `top` on are alike, and share rests[top].
Expression JsonSyntax::list(std::string_view open, const ListShape& shape, std::string_view close) {
  // The comma is kept out of `more`, so that all the entries which may come next share one.
  struct Rest {
    bool may_close = false;
    Expression more;  // From the next thing in the list to the closing bracket.
  };
  if (shape.least > shape.most) return std::nullopt;
  const int64_t entries = std::ssize(shape.entries);
  const bool most_counts = shape.most != kUnbounded && (shape.further || shape.most < entries);
  const int64_t top = std::min(entries, std::max<int64_t>(most_counts ? shape.most : shape.least, 1));
  // XGrammar's work grows with the square of the entries that may come next.
  const auto optional = std::ranges::count(shape.entries, false, &ListEntry::required);
  if (!shape.positional && optional > kMostOptionalEntries)
    fail("an object has {} properties that are not required; the limit is {}", optional,
         kMostOptionalEntries);
  if (!shape.positional && entries * top > kMostCountedPlaces)
    fail("minProperties or maxProperties cannot be enforced for an object of {} properties", entries);
  const std::string closing = inner_space_ + " " + string_literal(close);
  const auto as_rule = [&](const Expression& body) {
    return body ? Expression(rules_.add(*body)) : std::nullopt;
  };
  const auto spelled = [&](const Rest& rest, const std::string& before_more, const std::string& close_now) {
    return as_rule(any_of({rest.more ? Expression(before_more + " " + *rest.more) : std::nullopt,
                           rest.may_close ? Expression(close_now) : std::nullopt}));
  };
  // In an array, an entry's position is also the count before it.
  const auto fewest_before = [&](int64_t entry) { return shape.positional ? std::min(entry, top) : 0; };

  std::vector<Rest> rests(top + 1);
  for (int64_t count = fewest_before(entries); count <= top; ++count) {
    rests[count].may_close = count >= shape.least;
    if (!shape.further || count >= shape.most) continue;
    const std::string others =
        repeated(rules_.add(comma_ + " " + *shape.further), std::max<int64_t>(shape.least - count - 1, 0),
                 shape.most == kUnbounded ? kUnbounded : shape.most - count - 1);
    rests[count].more = rules_.add(fmt::format("{} {} {}", *shape.further, others, closing));
  }
  for (int64_t index = entries - 1; index >= 0; --index) {
    const ListEntry& entry = shape.entries[index];
    for (int64_t count = fewest_before(index); count <= std::min(index, top); ++count) {
      const Expression next =
          count < shape.most ? spelled(rests[std::min(count + 1, top)], comma_, closing) : std::nullopt;
      const Expression written = next ? Expression(entry.expression + " " + *next) : std::nullopt;
      const Rest left_out = entry.required     ? Rest()
                            : shape.positional ? Rest{count >= shape.least}
                                               : rests[count];
      rests[count] = {left_out.may_close, as_rule(any_of({written, left_out.more}))};
    }
  }
  const Expression inside = spelled(rests[0], inner_space_, string_literal(close));
  return inside ? Expression(rules_.add(string_literal(open) + " " + *inside)) : std::nullopt;
}

}  // namespace lockstep::grammar
