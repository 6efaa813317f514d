#include "text/grammar/languages.h"

#include <algorithm>

#include "core/error.h"
#include "text/utf8.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMostWork = 4'000'000;

}  // namespace

Automaton without_dead_ends(Automaton states) {
  std::vector<std::vector<int>> sources(states.size());
  std::vector<int> pending;
  for (int state = 0; state < std::ssize(states); ++state) {
    for (const auto& edge : states[state].edges) sources[edge.first].push_back(state);
    if (states[state].accepts) pending.push_back(state);
  }
  std::map<int, int> new_numbers;
  while (!pending.empty()) {
    const int state = pending.back();
    pending.pop_back();
    if (new_numbers.emplace(state, 0).second)
      pending.insert(pending.end(), sources[state].begin(), sources[state].end());
  }
  for (int next = 0; auto& entry : new_numbers) entry.second = next++;

  Automaton kept;
  for (const auto& entry : new_numbers) {
    kept.push_back({states[entry.first].accepts});
    for (auto& [target, characters] : states[entry.first].edges) {
      if (new_numbers.contains(target)) kept.back().edges[new_numbers[target]] = std::move(characters);
    }
  }
  return kept;
}

Languages::Languages() {
  number({Kind::Either});
  number({.kind = Kind::Sequence, .has_empty_text = true});
  number({.kind = Kind::Both, .has_empty_text = true});
}

void Languages::count_work(size_t steps) {
  work_ += steps;
  if (work_ > kMostWork)
    fail("its patterns are too intricate: following them passes the limit of {} steps", kMostWork);
}

Language Languages::number(Expression expression) {
  count_work(1 + expression.parts.size() + expression.characters.ranges().size());
  const auto [entry, is_new] = numbers_.try_emplace(std::move(expression), expressions_.size());
  if (is_new) expressions_.push_back(&entry->first);
  return entry->second;
}

Language Languages::one_of(const CharSet& characters) {
  return characters.empty() ? kNothing : number({Kind::Characters, {}, characters});
}

Language Languages::literal(std::string_view text) {
  Language rest = kEmptyText;
  while (!text.empty()) {
    const std::string_view character = text::last_character(text);
    rest = sequence(one_of(CharSet::of(text::code_point(character))), rest);
    text.remove_suffix(character.size());
  }
  return rest;
}

// Sequences nest to the right, so that the same items always give the same number.
Language Languages::sequence(Language first, Language second) {
  if (first == kNothing || second == kNothing) return kNothing;
  if (second == kEmptyText) return first;
  if (first == kEmptyText) return second;
  std::vector<Language> items;
  for (; expressions_[first]->kind == Kind::Sequence; first = expressions_[first]->parts[1])
    items.push_back(expressions_[first]->parts[0]);
  items.push_back(first);
  for (auto item = items.rbegin(); item != items.rend(); ++item) {
    second = number({.kind = Kind::Sequence,
                     .parts = {*item, second},
                     .has_empty_text = has_empty_text(*item) && has_empty_text(second)});
  }
  return second;
}

Language Languages::repeat(Language item, int64_t least, int64_t most) {
  if (least > most) return kNothing;
  if (most == 0 || item == kEmptyText) return kEmptyText;
  if (item == kNothing) return least == 0 ? kEmptyText : kNothing;
  if (has_empty_text(item)) least = 0;
  if (least == 0 && most == kUnbounded && expressions_[item]->characters == CharSet::all()) return kAnything;
  return number({Kind::Repeat, {item}, {}, least, most, least == 0});
}

// kNothing is an Either of no parts and kAnything a Both of none, so flattening drops each where it is idle.
Language Languages::combine(Kind kind, const std::vector<Language>& parts) {
  const Language overriding = kind == Kind::Either ? kAnything : kNothing;
  std::vector<Language> flat;
  for (const Language part : parts) {
    if (part == overriding) return overriding;
    const Expression& expression = *expressions_[part];
    if (expression.kind != kind) flat.push_back(part);
    if (expression.kind == kind) flat.insert(flat.end(), expression.parts.begin(), expression.parts.end());
  }
  count_work(flat.size());
  std::ranges::sort(flat);
  flat.erase(std::ranges::unique(flat).begin(), flat.end());
  if (flat.size() == 1) return flat[0];
  const auto empty = std::ranges::count_if(flat, [this](Language part) { return has_empty_text(part); });
  const bool has_empty = kind == Kind::Either ? empty > 0 : empty == std::ssize(flat);
  return number({.kind = kind, .parts = std::move(flat), .has_empty_text = has_empty});
}

Language Languages::either(const std::vector<Language>& options) { return combine(Kind::Either, options); }

Language Languages::both(const std::vector<Language>& conditions) { return combine(Kind::Both, conditions); }

Language Languages::all_but(Language excluded) {
  if (excluded == kNothing || excluded == kAnything) return excluded == kNothing ? kAnything : kNothing;
  return number({.kind = Kind::Not, .parts = {excluded}, .has_empty_text = !has_empty_text(excluded)});
}

Language Languages::after(Language language, char32_t character) {
  count_work(1);
  if (language <= kAnything) return language == kAnything ? kAnything : kNothing;
  const Expression& expression = *expressions_[language];
  if (expression.kind == Kind::Characters)
    return expression.characters.contains(character) ? kEmptyText : kNothing;
  if (const auto known = derivatives_.find({language, character}); known != derivatives_.end())
    return known->second;
  return derivatives_[{language, character}] = derive(expression, character);
}

Language Languages::derive(const Expression& expression, char32_t character) {
  const std::vector<Language>& parts = expression.parts;
  if (expression.kind == Kind::Not) return all_but(after(parts[0], character));
  if (expression.kind == Kind::Repeat) {
    const int64_t most = expression.most == kUnbounded ? kUnbounded : expression.most - 1;
    return sequence(after(parts[0], character),
                    repeat(parts[0], std::max<int64_t>(expression.least - 1, 0), most));
  }
  if (expression.kind == Kind::Sequence) {
    const Language within_first = sequence(after(parts[0], character), parts[1]);
    return has_empty_text(parts[0]) ? either({within_first, after(parts[1], character)}) : within_first;
  }
  std::vector<Language> derived;
  derived.reserve(parts.size());
  for (const Language part : parts) derived.push_back(after(part, character));
  return combine(expression.kind, derived);
}

void Languages::add_boundaries(Language language, std::vector<char32_t>& boundaries) {
  const Expression& expression = *expressions_[language];
  count_work(1 + expression.characters.ranges().size());
  for (const auto [first, last] : expression.characters.ranges())
    boundaries.insert(boundaries.end(), {first, last + 1});
  for (const Language part : expression.parts) {
    add_boundaries(part, boundaries);
    if (expression.kind == Kind::Sequence && !has_empty_text(part)) break;
  }
}

bool Languages::matches(Language language, std::string_view text) {
  while (!text.empty()) {
    const std::string_view character = text::first_character(text);
    language = after(language, text::code_point(character));
    text.remove_prefix(character.size());
  }
  return has_empty_text(language);
}

Automaton Languages::automaton(Language language) {
  std::vector<Language> found = {language};
  std::map<Language, int> state_of = {{language, 0}};
  Automaton states;
  while (states.size() < found.size()) {
    if (found.size() > kMostStates)
      fail("following it takes an automaton of more than {} states, which is the limit", kMostStates);
    const Language current = found[states.size()];
    std::vector<char32_t> boundaries = {0, 0xd800, 0xe000, kLastCharacter + 1};
    add_boundaries(current, boundaries);
    std::ranges::sort(boundaries);
    boundaries.erase(std::ranges::unique(boundaries).begin(), boundaries.end());

    std::map<int, std::vector<CharSet::Range>> edges;
    for (size_t i = 0; i + 1 < boundaries.size(); ++i) {
      const Language next = boundaries[i] == 0xd800 ? kNothing : after(current, boundaries[i]);
      if (next == kNothing) continue;
      const auto [entry, is_new] = state_of.try_emplace(next, found.size());
      if (is_new) found.push_back(next);
      edges[entry->second].push_back({boundaries[i], boundaries[i + 1] - 1});
    }
    states.push_back({has_empty_text(current)});
    for (auto& [target, ranges] : edges) states.back().edges[target] = CharSet(std::move(ranges));
  }
  return without_dead_ends(std::move(states));
}

}  // namespace lockstep::grammar
