#include "text/grammar/regex.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <optional>

#include "core/error.h"
#include "core/parse.h"
#include "text/utf8.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kLongestRegex = 8192;
constexpr int kDeepestGroup = 64;

// A class of characters, in both of the readings of RegexReading.
struct Characters {
  CharSet narrow;
  CharSet wide = narrow;

  Characters operator~() const { return {~wide, ~narrow}; }
  Characters operator|(const Characters& other) const {
    if (narrow == ~other.wide && wide == ~other.narrow)
      return {CharSet::all()};  // Such as [\s\S], in any reading.
    return {narrow | other.narrow, wide | other.wide};
  }
  std::optional<char32_t> only_member() const {
    const auto& ranges = wide.ranges();
    return ranges.size() == 1 && ranges[0].first == ranges[0].last ? std::optional(ranges[0].first)
                                                                   : std::nullopt;
  }
};

Characters digits() { return {{{'0', '9'}}, CharSet::in_category("Nd")}; }

Characters word_characters() {
  const CharSet ascii = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  return {ascii, ascii | CharSet{{0x80, kLastCharacter}}};
}

Characters spaces() {
  const CharSet ascii = {{'\t', '\r'}, {' ', ' '}};
  return {ascii, ascii | CharSet::in_category("Z") | CharSet{{0x1c, 0x1f}, {0x85, 0x85}, {0xfeff, 0xfeff}}};
}

// A piece of a regex. One that holds an assertion, such as $, has no language by itself: what it matches
// depends on what follows it.
struct Piece {
  Language language = Languages::kEmptyText;
  std::function<Language(Language rest)> asserting;
};

class RegexParser {
 public:
  // `at_text_start` is false for a match that begins later in the text, where ^ fails.
  RegexParser(Languages& languages, std::string_view regex, RegexReading reading, bool at_text_start)
      : languages_(languages),
        size_(regex.size()),
        rest_(regex),
        reading_(reading),
        at_text_start_(at_text_start) {}

  // The texts that begin with a match and go on with one of `rest`.
  Language parse(Language rest) {
    const Piece whole = alternatives();
    if (!rest_.empty()) refuse("a ) that closes nothing");
    return followed_by(whole, rest);
  }

 private:
  [[noreturn]] void refuse(std::string_view what) const {
    fail("it has {} (at byte {})", what, size_ - rest_.size());
  }
  [[noreturn]] void unsupported(std::string_view what) const {
    refuse(fmt::format("{}, which cannot be enforced", what));
  }

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t take_character() {
    if (rest_.empty()) refuse("an unfinished class or escape");
    const std::string_view character = text::first_character(rest_);
    rest_.remove_prefix(character.size());
    return text::code_point(character);
  }

  std::string_view take_until(char end) {
    const size_t length = rest_.find(end);
    if (length == std::string_view::npos) refuse(fmt::format("no closing {}", end));
    const std::string_view text = rest_.substr(0, length);
    rest_.remove_prefix(length + 1);
    return text;
  }

  Language followed_by(const Piece& piece, Language rest) {
    return piece.asserting ? piece.asserting(rest) : languages_.sequence(piece.language, rest);
  }

  // Makes one piece of `parts`, given how to find what they match before some rest.
  static Piece joined(std::vector<Piece> parts,
                      std::function<Language(const std::vector<Piece>&, Language)> before) {
    if (std::ranges::none_of(parts, [](const Piece& part) { return bool(part.asserting); }))
      return {before(parts, Languages::kEmptyText)};
    return {.asserting = std::bind_front(std::move(before), std::move(parts))};
  }

  Piece any_of(std::vector<Piece> options) {
    return joined(std::move(options), [this](const std::vector<Piece>& parts, Language rest) {
      std::vector<Language> each;
      each.reserve(parts.size());
      for (const Piece& part : parts) each.push_back(followed_by(part, rest));
      return languages_.either(each);
    });
  }

  Piece alternatives() {
    const bool began_leading = leading_;
    bool all_leading = true;
    std::vector<Piece> options;
    do {
      leading_ = began_leading;
      options.push_back(sequence());
      all_leading = all_leading && leading_;
    } while (take("|"));
    leading_ = all_leading;
    return any_of(std::move(options));
  }

  Piece sequence() {
    std::vector<Piece> items;
    while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') items.push_back(repeated(atom()));
    return joined(std::move(items), [this](const std::vector<Piece>& parts, Language rest) {
      for (auto part = parts.rbegin(); part != parts.rend(); ++part) rest = followed_by(*part, rest);
      return rest;
    });
  }

  // A brace that begins no count is an ordinary character.
  std::optional<std::pair<int64_t, int64_t>> take_count() {
    if (take("*")) return {{0, kUnbounded}};
    if (take("+")) return {{1, kUnbounded}};
    if (take("?")) return {{0, 1}};
    const size_t end = rest_.find_first_not_of("0123456789,", 1);
    if (!rest_.starts_with('{') || end == std::string_view::npos || end == 1 || rest_[end] != '}')
      return std::nullopt;
    const std::string_view inside = take_until('}').substr(1);
    const size_t comma = inside.find(',');
    const std::string_view upper = comma == std::string_view::npos ? inside : inside.substr(comma + 1);
    const std::optional<int64_t> least = comma == 0 ? 0 : parse_number<int64_t>(inside.substr(0, comma));
    const std::optional<int64_t> most = upper.empty() ? kUnbounded : parse_number<int64_t>(upper);
    if (!least || !most || *least > *most) refuse("a count that is no range");
    return {{*least, *most}};
  }

  Piece repeated(Piece item) {
    const auto count = take_count();
    if (!count) return item;
    take("?");  // A lazy repeat matches the same texts.
    if (take_count()) unsupported("a possessive or doubled repeat");
    const auto [least, most] = *count;
    if (!item.asserting) return {languages_.repeat(item.language, least, most)};
    if (least != 0 || most != 1) unsupported("an anchor or lookahead within a repeat");
    return any_of({{}, std::move(item)});
  }

  Piece atom() {
    if (take("(")) return group();
    if (take("^") || take("\\A")) {
      if (!leading_) unsupported("a ^ after its start");
      return {.asserting = [this](Language rest) { return at_text_start_ ? rest : Languages::kNothing; }};
    }
    if (take("$") || take("\\Z") || take("\\z")) {
      return {.asserting = [this](Language rest) { return languages_.both({Languages::kEmptyText, rest}); }};
    }
    if (take_count()) refuse("a repeat of nothing");
    leading_ = false;
    const Characters line_end = {CharSet::of('\n'), {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}};
    const Characters found = take(".") ? ~line_end : take("[") ? character_class() : class_member();
    return {languages_.one_of(reading_ == RegexReading::Narrow ? found.narrow : found.wide)};
  }

  Piece group_body() {
    if (++depth_ > kDeepestGroup)
      refuse(fmt::format("groups nested deeper than the limit of {}", kDeepestGroup));
    Piece body = alternatives();
    if (!take(")")) refuse("a ( that is never closed");
    --depth_;
    return body;
  }

  Piece group() {
    if (take("?=")) return lookahead(false);
    if (take("?!")) return lookahead(true);
    if (take("?<=") || take("?<!")) unsupported("a lookbehind");
    if (take("?<") || take("?P<")) {
      take_until('>');
    } else if (!take("?:") && take("?")) {
      unsupported("a flag or special group, such as (?i)");
    }
    return group_body();
  }

  Piece lookahead(bool negated) {
    const auto [leading, reading] = std::pair(leading_, reading_);
    if (negated) reading_ = reading == RegexReading::Narrow ? RegexReading::Wide : RegexReading::Narrow;
    const Language ahead = followed_by(group_body(), Languages::kAnything);
    std::tie(leading_, reading_) = std::pair(leading, reading);
    const Language required = negated ? languages_.all_but(ahead) : ahead;
    return {.asserting = [this, required](Language rest) { return languages_.both({required, rest}); }};
  }

  Characters character_class() {
    const bool negated = take("^");
    std::vector<CharSet::Range> plain;
    Characters others;
    do {
      if (rest_.starts_with("[:")) unsupported("a POSIX class");
      const Characters member = class_member();
      const std::optional<char32_t> first = member.only_member();
      if (!first) {
        others = others | member;
      } else if (rest_.starts_with("-]") || !take("-")) {
        plain.push_back({*first, *first});
      } else if (const std::optional<char32_t> last = class_member().only_member(); last >= first) {
        plain.push_back({*first, *last});
      } else {
        refuse("a range of characters that runs backwards");
      }
    } while (!take("]"));
    const Characters all = others | Characters{CharSet(std::move(plain))};
    return negated ? ~all : all;
  }

  Characters class_member() {
    if (!take("\\")) return {CharSet::of(take_character())};
    const char32_t letter = take_character();
    switch (letter) {
      case 'd': return digits();
      case 'D': return ~digits();
      case 'w': return word_characters();
      case 'W': return ~word_characters();
      case 's': return spaces();
      case 'S': return ~spaces();
      case 'p': return category();
      case 'P': return ~category();
      case 'x': return coded(2);
      case 'u': return coded(4);
      case 'U': return coded(8);
      case 'b':
      case 'B': unsupported("a word boundary");
      case '0': return {CharSet::of(0)};
      default: break;
    }
    if (letter >= 0x80 || std::isalnum(static_cast<int>(letter)) == 0) return {CharSet::of(letter)};
    if (const size_t control = std::u32string_view(U"tnvfr").find(letter);
        control != std::u32string_view::npos)
      return {CharSet::of('\t' + control)};
    if (letter <= '9' || letter == 'k') unsupported("a back reference");
    refuse(fmt::format("the unknown escape \\{}", static_cast<char>(letter)));
  }

  Characters category() {
    const std::string name = take("{") ? std::string(take_until('}')) : text::to_utf8(take_character());
    const CharSet members = CharSet::in_category(name);
    if (members.empty())
      unsupported(fmt::format("the Unicode property {} (it is no general category)", excerpt(name)));
    return {members};
  }

  Characters coded(size_t width) {
    const bool braced = take("{");
    const std::string_view hex = braced ? take_until('}') : rest_.substr(0, width);
    uint32_t code = 0;
    const auto [end, error] = std::from_chars(hex.begin(), hex.end(), code, 16);
    if (error != std::errc() || end != hex.end() || (!braced && hex.size() < width) || code > kLastCharacter)
      refuse("a broken character code");
    if (CharSet::of(code).empty()) unsupported("a surrogate in place of its character");
    if (!braced) rest_.remove_prefix(width);
    return {CharSet::of(code)};
  }

  Languages& languages_;
  size_t size_;
  std::string_view rest_;
  RegexReading reading_;
  bool at_text_start_;
  bool leading_ = true;  // Whether nothing that matches a character can have come before.
  int depth_ = 0;
};

}  // namespace

Language parse_regex(Languages& languages, std::string_view regex, RegexMatch match, RegexReading reading) {
  if (regex.size() > kLongestRegex) fail("it has {} bytes; the limit is {}", regex.size(), kLongestRegex);
  const auto parse = [&](bool at_text_start, Language rest) {
    return RegexParser(languages, regex, reading, at_text_start).parse(rest);
  };
  if (match == RegexMatch::Whole) return parse(true, Languages::kEmptyText);
  const Language some_text = languages.repeat(languages.one_of(CharSet::all()), 1, kUnbounded);
  return languages.either(
      {parse(true, Languages::kAnything), languages.sequence(some_text, parse(false, Languages::kAnything))});
}

}  // namespace lockstep::grammar
