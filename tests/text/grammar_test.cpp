#include "text/grammar/grammar.h"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <regex>

#include "text/grammar/regex.h"

namespace lockstep {
namespace {

const Tokenizer& tokenizer() {
  static const std::unique_ptr<Tokenizer> kTokenizer = load_tokenizer(LOCKSTEP_FIXTURES "/tokenizers/gpt2");
  return *kTokenizer;
}

GrammarSpec schema(std::string text) { return {GrammarSpec::Kind::JsonSchema, std::move(text)}; }

bool allows_next(const GrammarMatcher& matcher, int32_t token) {
  std::vector<uint32_t> mask((tokenizer().size() + 31) / 32);
  matcher.fill_mask(mask);
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

bool allows(const CompiledGrammar& grammar, const std::string& text) {
  GrammarMatcher matcher(grammar);
  for (const int32_t token : tokenizer().encode(text, false)) {
    if (!allows_next(matcher, token)) return false;
    matcher.accept(token);
  }
  return matcher.complete();
}

TEST(GrammarCache, CompilesEachSpecOnceEvenIfItIsRefused) {
  GrammarCache cache(tokenizer(), tokenizer().size());
  for (int round = 0; round < 3; ++round) {
    EXPECT_TRUE(allows(*cache.get(schema(R"({"type": "null"})")), "null"));
    EXPECT_FALSE(allows(*cache.get(schema(R"({"type": "boolean"})")), "null"));
    EXPECT_THROW(cache.get(schema(R"({"type": 1})")), Error);
  }
  EXPECT_EQ(cache.compilations(), 3);
}

TEST(GrammarCache, ForgetsTheLeastRecentlyUsed) {
  constexpr int kDistinct = 1500;
  GrammarCache cache(tokenizer(), tokenizer().size());
  const auto constant = [](int value) { return schema(fmt::format(R"({{"const": {}}})", value)); };
  GrammarMatcher in_use(*cache.get(constant(1)));
  for (int value = 2; value < kDistinct; ++value) {
    cache.get(constant(0));
    cache.get(constant(value));
  }
  EXPECT_EQ(cache.compilations(), kDistinct);
  cache.get(constant(1));
  EXPECT_EQ(cache.compilations(), kDistinct + 1);
  EXPECT_TRUE(allows_next(in_use, tokenizer().encode("1", false)[0]));
}

TEST(GrammarMatcher, ACopyGoesOnByItself) {
  GrammarCache cache(tokenizer(), tokenizer().size());
  GrammarMatcher first(*cache.get({GrammarSpec::Kind::Regex, "a|bb"}));
  GrammarMatcher second = first;
  first.accept(tokenizer().encode("a", false)[0]);
  second.accept(tokenizer().encode("b", false)[0]);
  EXPECT_TRUE(first.complete());
  EXPECT_FALSE(second.complete());
}

// In thousandths, so that the comparisons here are exact.
TEST(Schema, RangesHoldExactlyTheirNumbers) {
  GrammarCache cache(tokenizer(), tokenizer().size());
  EXPECT_TRUE(rc::check([&] {
    const int scale = *rc::gen::element(1, 50, 1000, 100000);
    const int low = scale * *rc::gen::inRange(-120, 120);
    const int high = low + 2000 + scale * *rc::gen::inRange(0, 120);
    const bool integer = *rc::gen::arbitrary<bool>();
    const bool open = *rc::gen::arbitrary<bool>();
    const auto grammar =
        cache.get(schema(fmt::format(R"({{"type": "{}", "{}": {}, "{}": {}}})",
                                     integer ? "integer" : "number", open ? "exclusiveMinimum" : "minimum",
                                     low / 1000.0, open ? "exclusiveMaximum" : "maximum", high / 1000.0)));
    for (const int near : {low, high, 0, (low + high) / 2, low / 1000 * 1000, high / 1000 * 1000}) {
      for (const int value : {near - 1000, near - 1, near, near + 1, near + 1000}) {
        const bool inside = open ? value > low && value < high : value >= low && value <= high;
        RC_ASSERT(allows(*grammar, fmt::format("{}", value / 1000.0)) ==
                  (inside && (!integer || value % 1000 == 0)));
      }
    }
  }));
}

std::string random_regex(int depth) {
  std::string regex;
  for (int items = *rc::gen::inRange(1, 4); items > 0; --items) {
    const bool nests = depth < 2 && *rc::gen::inRange(0, 3) == 0;
    regex += nests ? "(" + random_regex(depth + 1) + "|" + random_regex(depth + 1) + ")"
                   : *rc::gen::element<std::string>("a", "b", ".", "[ab]", "[^a]", "\\d", "\\W");
    regex += *rc::gen::element<std::string>("", "", "*", "+", "?", "{2}", "{1,2}", "{2,}");
  }
  return regex;
}

TEST(Regex, MatchesWhatTheStandardLibraryDoes) {
  using namespace grammar;
  EXPECT_TRUE(rc::check([] {
    const std::string regex = *rc::gen::element<std::string>("", "^", "(?!ab)", "(?=.*1$)") +
                              random_regex(1) + *rc::gen::element<std::string>("", "$");
    const std::regex reference(regex);
    Languages languages;
    const Automaton whole = languages.automaton(parse_regex(languages, regex, RegexMatch::Whole));
    const Language anywhere = parse_regex(languages, regex, RegexMatch::Anywhere);
    for (int trial = 0; trial < 30; ++trial) {
      const auto text =
          *rc::gen::container<std::string>(*rc::gen::inRange(0, 7), rc::gen::element('a', 'b', '1', '-'));
      int state = whole.empty() ? -1 : 0;
      for (size_t at = 0; at < text.size() && state >= 0; ++at) {
        const auto& edges = whole[state].edges;
        const auto edge =
            std::ranges::find_if(edges, [&](const auto& each) { return each.second.contains(text[at]); });
        state = edge == edges.end() ? -1 : edge->first;
      }
      RC_ASSERT((state >= 0 && whole[state].accepts) == std::regex_match(text, reference));
      RC_ASSERT(languages.matches(anywhere, text) == std::regex_search(text, reference));
    }
  }));
}

}  // namespace
}  // namespace lockstep
