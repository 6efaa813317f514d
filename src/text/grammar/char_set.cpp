#include "text/grammar/char_set.h"

#include <utf8proc.h>

#include <algorithm>
#include <map>
#include <string>

namespace lockstep::grammar {
namespace {

constexpr CharSet::Range kSurrogates = {0xd800, 0xdfff};

std::map<std::string, std::vector<CharSet::Range>> ranges_by_category() {
  std::map<std::string, std::vector<CharSet::Range>> categories;
  for (char32_t first = 0, next = 1; first <= kLastCharacter; first = next++) {
    while (next <= kLastCharacter && utf8proc_category(next) == utf8proc_category(first)) ++next;
    categories[utf8proc_category_string(first)].push_back({first, next - 1});
  }
  return categories;
}

}  // namespace

CharSet::CharSet(std::vector<Range> ranges) {
  const auto append = [this](char32_t first, char32_t last) {
    if (first > last) return;
    if (ranges_.empty() || first > ranges_.back().last + 1) ranges_.push_back({first, last});
    ranges_.back().last = std::max(ranges_.back().last, last);
  };
  std::ranges::sort(ranges);
  for (const auto [first, last] : ranges) append(first, std::min<char32_t>(last, kSurrogates.first - 1));
  for (const auto [first, last] : ranges) append(std::max<char32_t>(first, kSurrogates.last + 1), last);
}

CharSet CharSet::in_category(std::string_view name) {
  static const auto kCategories = ranges_by_category();
  std::vector<Range> ranges;
  for (const auto& [category, members] : kCategories) {
    if (!name.empty() && category.starts_with(name))
      ranges.insert(ranges.end(), members.begin(), members.end());
  }
  return CharSet(std::move(ranges));
}

CharSet CharSet::operator~() const {
  std::vector<Range> gaps;
  char32_t next = 0;
  for (const auto [first, last] : ranges_) {
    if (first > next) gaps.push_back({next, first - 1});
    next = last + 1;
  }
  gaps.push_back({next, kLastCharacter});
  return CharSet(std::move(gaps));
}

CharSet CharSet::operator|(const CharSet& other) const {
  std::vector<Range> both = ranges_;
  both.insert(both.end(), other.ranges_.begin(), other.ranges_.end());
  return CharSet(std::move(both));
}

bool CharSet::contains(char32_t character) const {
  const auto range = std::ranges::lower_bound(ranges_, character, {}, &Range::last);
  return range != ranges_.end() && range->first <= character;
}

}  // namespace lockstep::grammar
