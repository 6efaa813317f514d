#pragma once

#include <compare>
#include <initializer_list>
#include <string_view>
#include <vector>

namespace lockstep::grammar {

inline constexpr char32_t kLastCharacter = 0x10ffff;

// A set of Unicode characters. It never holds a surrogate, which UTF-8 cannot spell.
class CharSet {
 public:
  struct Range {
    char32_t first = 0;
    char32_t last = 0;
    auto operator<=>(const Range&) const = default;
  };

  CharSet() = default;
  explicit CharSet(std::vector<Range> ranges);  // In any order, and they may overlap.
  CharSet(std::initializer_list<Range> ranges) : CharSet(std::vector(ranges)) {}
  static CharSet all() { return {{0, kLastCharacter}}; }
  static CharSet of(char32_t character) { return {{character, character}}; }
  // Those whose general category begins with `name`, such as "L" or "Nd". Empty for an unknown name.
  static CharSet in_category(std::string_view name);

  CharSet operator~() const;
  CharSet operator|(const CharSet& other) const;
  CharSet operator&(const CharSet& other) const { return ~(~*this | ~other); }
  auto operator<=>(const CharSet&) const = default;

  bool contains(char32_t character) const;
  bool empty() const { return ranges_.empty(); }
  const std::vector<Range>& ranges() const { return ranges_; }  // Ascending, with gaps between them.

 private:
  std::vector<Range> ranges_;
};

}  // namespace lockstep::grammar
