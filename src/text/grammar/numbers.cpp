#include "text/grammar/numbers.h"

#include <json_schema_converter.h>  // XGrammar's, for its regexes of ranges.

#include <cmath>
#include <numeric>

#include "core/error.h"
#include "text/grammar/regex.h"

namespace lockstep::grammar {
namespace {

// A bound beyond these is moved in, which leaves out only valid numbers.
constexpr long double kLargestInteger = INT64_MAX - 1;
constexpr long double kLargestDecimal = 1e15L;
constexpr int64_t kLargestStep = 1000;

// OpenAPI's.
const std::map<std::string, std::pair<long double, long double>> kIntegerFormats = {
    {"int8", {INT8_MIN, INT8_MAX}},    {"int16", {INT16_MIN, INT16_MAX}}, {"int32", {INT32_MIN, INT32_MAX}},
    {"int64", {INT64_MIN, INT64_MAX}}, {"uint8", {0, UINT8_MAX}},         {"uint16", {0, UINT16_MAX}},
    {"uint32", {0, UINT32_MAX}},       {"uint64", {0, UINT64_MAX}}};

// XGrammar's regex for a range without bounds allows leading zeros, and that for an empty one the empty text.
// From 10 digits on, six decimals would be more than a double holds, and could round onto a bound.
Automaton matching(Languages& languages, const std::string& regex) {
  const Language number =
      parse_regex(languages, R"((?!-0(\.0*)?$|-?\d{10,}\.)-?(0|[1-9]\d*)(\.\d+)?)", RegexMatch::Whole);
  return languages.automaton(languages.both({parse_regex(languages, regex, RegexMatch::Whole), number}));
}

// The multiples of `step` among an automaton's integers. Each new state is an old one and a remainder.
Automaton only_multiples(const Automaton& integers, int64_t step) {
  using State = std::pair<int, int64_t>;
  std::vector<State> found = {{0, 0}};
  std::map<State, int> numbers = {{found[0], 0}};
  Automaton multiples;
  while (multiples.size() < found.size() && found.size() <= kMostStates) {
    const auto [state, remainder] = found[multiples.size()];
    multiples.push_back({integers[state].accepts && remainder == 0});
    for (const auto& [target, characters] : integers[state].edges) {
      for (const char digit : std::string_view("-0123456789")) {
        if (!characters.contains(digit)) continue;
        const State next = {target, digit == '-' ? 0 : (remainder * 10 + (digit - '0')) % step};
        const auto [entry, is_new] = numbers.try_emplace(next, found.size());
        if (is_new) found.push_back(next);
        CharSet& edge = multiples.back().edges[entry->second];
        edge = edge | CharSet::of(digit);
      }
    }
  }
  if (found.size() > kMostStates)
    fail("multipleOf {} with these bounds passes the limit of {} states", step, kMostStates);
  return without_dead_ends(std::move(multiples));
}

}  // namespace

NumberLimits::NumberLimits(const Schema& schema, const Conditions& conditions)
    : schema_(schema), conditions_(conditions) {
  const auto tighten = [&](const char* keyword, bool exclusive, int direction, std::optional<Bound>& bound) {
    for (const OrderedJson* stated : conditions.values_of(keyword)) {
      const auto value = stated->get<long double>();
      if (!bound || direction * value >= direction * bound->value) bound = {value, exclusive};
    }
  };
  // The exclusive ones come last, and so win a tie.
  tighten("minimum", false, 1, lower_);
  tighten("exclusiveMinimum", true, 1, lower_);
  tighten("maximum", false, -1, upper_);
  tighten("exclusiveMaximum", true, -1, upper_);
  for (const OrderedJson* format : conditions.values_of("format")) {
    const auto range = kIntegerFormats.find(format->get<std::string>());
    if (range == kIntegerFormats.end()) continue;
    if (!lower_ || lower_->value < range->second.first) lower_ = {range->second.first};
    if (!upper_ || upper_->value > range->second.second) upper_ = {range->second.second};
  }
  for (const OrderedJson* step : conditions.values_of("multipleOf")) {
    const bool fits = type_of(*step) == kInteger && step->get<double>() <= kLargestStep;
    if (fits) step_ = std::lcm(std::max<int64_t>(step_, 1), step->get<int64_t>());
    if (!fits || step_ > kLargestStep) {
      schema.refuse(conditions, "multipleOf",
                    fmt::format("can be enforced only for a whole number up to {}, found {}", kLargestStep,
                                describe(*step)));
    }
  }
}

bool NumberLimits::allows(const OrderedJson& number) const {
  const auto value = number.get<long double>();
  if (lower_ && (lower_->exclusive ? value <= lower_->value : value < lower_->value)) return false;
  if (upper_ && (upper_->exclusive ? value >= upper_->value : value > upper_->value)) return false;
  return step_ == 0 || std::fmod(value, step_) == 0;
}

Automaton NumberLimits::integers(Languages& languages) const {
  long double first = -kLargestInteger;
  long double last = kLargestInteger;
  if (lower_)
    first = std::max(first, lower_->exclusive ? std::floor(lower_->value) + 1 : std::ceil(lower_->value));
  if (upper_)
    last = std::min(last, upper_->exclusive ? std::ceil(upper_->value) - 1 : std::floor(upper_->value));
  if (first > last) return {};
  // An open side keeps the automaton for multiples small. Without multiples, a closed one bounds the digits.
  const auto side = [&](bool stated, long double value) {
    return stated || step_ == 0 ? std::optional(static_cast<int64_t>(value)) : std::nullopt;
  };
  Automaton all = matching(languages, xgrammar::GenerateRangeRegex(side(lower_.has_value(), first),
                                                                   side(upper_.has_value(), last)));
  return step_ == 0 || all.empty() ? all : only_multiples(all, step_);
}

Automaton NumberLimits::decimals(Languages& languages) const {
  const Bound lower = lower_ && lower_->value > -kLargestDecimal ? *lower_ : Bound{-kLargestDecimal};
  const Bound upper = upper_ && upper_->value < kLargestDecimal ? *upper_ : Bound{kLargestDecimal};
  if (lower.value > upper.value) return {};
  return matching(languages, xgrammar::GenerateFloatRangeRegex(static_cast<double>(lower.value),
                                                               static_cast<double>(upper.value),
                                                               lower.exclusive, upper.exclusive));
}

Expression NumberLimits::rule(bool integer, Rules& rules, Languages& languages, JsonSyntax& syntax) const {
  if (!lower_ && !upper_ && step_ == 0) return integer ? syntax.integer() : syntax.number();
  const Automaton automaton = integer || step_ != 0 ? integers(languages) : decimals(languages);
  if (automaton.empty() &&
      (!lower_ || !upper_ || (!integer && step_ == 0 && lower_->value < upper_->value))) {
    const char* keyword = !lower_ ? (upper_->exclusive ? "exclusiveMaximum" : "maximum")
                                  : (lower_->exclusive ? "exclusiveMinimum" : "minimum");
    schema_.refuse(conditions_, keyword,
                   "cannot be enforced: no number in its range is short enough to be written");
  }
  return rules.add(automaton);
}

}  // namespace lockstep::grammar
