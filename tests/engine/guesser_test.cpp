// What is guessed, and which guesses a step runs.
#include <gtest/gtest.h>

#include <numeric>

#include "engine/speculation/forced_tokens.h"
#include "engine/speculation/lookup_guesser.h"
#include "engine/speculation/speculator.h"
#include "engine/speculation/suffix_index.h"
#include "engine/toy_model.h"

namespace lockstep {
namespace {

Suffix suffix_of(const Tokens& tokens) {
  Suffix suffix;
  for (const int32_t token : tokens) suffix.push(token);
  return suffix;
}

SuffixIndex index_of(const std::vector<Tokens>& texts, int64_t capacity = 256) {
  SuffixIndex index(capacity);
  for (const Tokens& text : texts) {
    for (const int32_t token : text) index.append(token);
    index.end_text();
  }
  return index;
}

Tokens counting(int32_t first, int32_t count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// The token, the length of the match and its support; or -1.
std::tuple<int32_t, int32_t, Continuation::Support> after(const SuffixIndex& index, const Tokens& tokens) {
  const Continuation found = index.continuation(suffix_of(tokens)).value_or(Continuation{.token = -1});
  return {found.token, found.matched, found.support};
}

TEST(SuffixIndex, PrefersTheLongerMatchAndThenTheMoreFrequent) {
  using enum Continuation::Support;
  const SuffixIndex index = index_of({{1, 2, 3, 4, 50}, {3, 4, 60}, {3, 4, 60}, {7, 8, 70}, {7, 8, 70}});
  EXPECT_EQ(after(index, {1, 2, 3, 4}), std::tuple(50, 4, Alone));
  EXPECT_EQ(after(index, {9, 3, 4}), std::tuple(60, 2, Disputed));
  EXPECT_EQ(after(index, {8}), std::tuple(70, 1, Unanimous));
  EXPECT_FALSE(index.continuation(suffix_of({9})));
  EXPECT_FALSE(index.continuation(suffix_of({4, 50})));  // Its text ended there.
}

TEST(SuffixIndex, ForgetsAllButItsLatestTokens) {
  const SuffixIndex index = index_of({counting(0, 999)}, 64);  // With the text's end, 1,000.
  for (int32_t token = 0; token < 998; ++token)
    EXPECT_EQ(std::get<0>(after(index, {token})), token >= 1000 - 64 ? token + 1 : -1);
}

TEST(ForcedToken, IsTheOnlyOneOrTheLongestBeginningOfOneText) {
  const ToyTokenizer tokenizer;
  const auto forced_among = [&](const Tokens& tokens) {
    uint32_t mask = 0;
    for (const int32_t token : tokens) mask |= 1U << token;
    return forced_token(std::array{mask}, &tokenizer).value_or(Guess{-1}).token;
  };
  EXPECT_EQ(forced_among({4}), 4);
  EXPECT_EQ(forced_among({1, 5, 6}), 6);   // a, ab, abc
  EXPECT_EQ(forced_among({1, 2, 5}), -1);  // a, b, ab
  EXPECT_EQ(forced_among({}), -1);
}

class Lookup : public testing::Test {
 protected:
  Hypothesis written(const Request& request, const Tokens& output) const {
    Hypothesis hypothesis(context_, request);
    for (const int32_t token : output) hypothesis.append({token}, {});
    return hypothesis;
  }

  Tokens guesses(const Request& request, const Tokens& output, GuessLimits limits = {3, 0}) {
    Tokens tokens;
    for (const Guess& guess : guesser_->follow(request, 0)->guess(written(request, output), limits))
      tokens.push_back(guess.token);
    return tokens;
  }

  DecodingContext context_{.vocab = 1000, .end_tokens = {0}};
  std::unique_ptr<Guesser> guesser_ = make_lookup_guesser(context_.vocab, nullptr);
};

TEST_F(Lookup, CopiesThePromptAndTakesItUpAgainAfterACorrection) {
  // 14 comes again later, where a search for it alone would look first.
  const Request request{{10, 11, 12, 99, 98, 14, 15, 16, 17, 20, 21, 22, 23, 24, 25, 26, 14, 30, 31}};
  EXPECT_EQ(guesses(request, {10, 11}), Tokens({12, 99, 98}));
  EXPECT_EQ(guesses(request, {10, 11, 12, 13, 14}), Tokens({15, 16, 17}));
}

TEST_F(Lookup, DrawsOnEarlierOutputsUpToTheirEnd) {
  const Request first{{5, 6, 7}};
  const Request second{{8, 9}};
  EXPECT_EQ(guesses(second, {40}), Tokens());
  guesser_->note_output(written(first, {40, 41, 42, 0}));
  EXPECT_EQ(guesses(second, {40}), Tokens({41, 42}));
}

TEST_F(Lookup, KeepsToTheMaskAndGuessesWhatItForces) {
  EXPECT_EQ(guesses({{1, 2, 3, 4}, {.allowed_tokens = {1, 2, 4}}}, {1}), Tokens({2}));
  EXPECT_EQ(guesses({{1, 2, 3, 4}, {.allowed_tokens = {77}}}, {77}), Tokens({77, 77, 77}));
}

TEST_F(Lookup, LearnsToDistrustAKindOfGuessThatFails) {
  const Request request{counting(100, 60), {.max_tokens = 99}};
  const GuessLimits likely{1, 0.1F};
  EXPECT_EQ(guesses(request, {120}, likely), Tokens({121}));
  Tokens backwards = counting(100, 30);
  std::ranges::reverse(backwards);
  guesses(request, backwards);
  EXPECT_EQ(guesses(request, {120}, likely), Tokens());
}

// Reading the weights takes as long as 10 rows' arithmetic.
constexpr StepCosts kDense{.dense_weights = 10, .row = 1};

// Sequences that have their first token, and perhaps a prompt that is still to run.
class Decoders {
 public:
  Decoders(const std::optional<StepCosts>& costs, int64_t batch, int64_t prompt = 0) : speculator_(costs) {
    for (int64_t i = 0; i < batch; ++i) sequences_.push_back(scheduler_.add(History(1), i, 0));
    scheduler_.plan(false, order_, outputs_);
    if (prompt > 0) prompt_ = scheduler_.add(History(prompt), batch, static_cast<int32_t>(prompt) - 1);
  }

  // How many guesses the first runs, if each is right with that chance. -1 if none is asked for.
  int64_t step(float chance) {
    for (const Scheduler::Handle& sequence : sequences_) sequence->tokens.push_back(1);
    scheduler_.plan(false, order_, outputs_);
    bool asked = false;
    speculator_.add_guesses(scheduler_, order_, [&](const Sequence&, const GuessLimits& limits) {
      asked = true;
      std::vector<Guess> guesses(limits.most, {1, chance});
      for (size_t i = 1; i < guesses.size(); ++i) guesses[i].chance *= guesses[i - 1].chance;
      std::erase_if(guesses, [&](const Guess& guess) { return guess.chance < limits.least_chance; });
      return guesses;
    });
    return asked ? std::ssize(sequences_[0]->guesses) : -1;
  }

 private:
  Scheduler scheduler_{
      {.limits = {4096, 128, 4096, 8192, 1 << 20, 1 << 20}, .cache = roomy(Toy::Attention).cache}};
  Speculator speculator_;
  ForwardOrder order_;
  std::vector<Scheduler::Output> outputs_;
  std::vector<Scheduler::Handle> sequences_;
  Scheduler::Handle prompt_;
};

int64_t guesses_run(const std::optional<StepCosts>& costs, int64_t batch, float chance, int64_t prompt = 0) {
  return Decoders(costs, batch, prompt).step(chance);
}

TEST(Speculator, RunsMoreGuessesTheLikelierTheyAreAndTheEmptierTheStep) {
  EXPECT_EQ(guesses_run(kDense, 1, 0.05F), 0);
  EXPECT_GT(guesses_run(kDense, 1, 0.5F), 0);
  EXPECT_GT(guesses_run(kDense, 1, 0.95F), guesses_run(kDense, 1, 0.5F));
  EXPECT_GT(guesses_run(kDense, 1, 0.8F), guesses_run(kDense, 4, 0.8F));
  EXPECT_GT(guesses_run(kDense, 1, 0.5F), guesses_run(kDense, 1, 0.5F, 200));
}

TEST(Speculator, AsksForNoGuessInAFullBatchUnlessItIsToldToGuess) {
  EXPECT_EQ(guesses_run(kDense, 64, 0.99F), -1);
  EXPECT_EQ(guesses_run(std::nullopt, 64, 0.99F), 16);
}

TEST(Speculator, RestsALargeBatchAfterASearchThatLedToNothing) {
  Decoders decoders(StepCosts{.dense_weights = 1000, .row = 1}, 64);
  EXPECT_EQ(decoders.step(0), 0);
  EXPECT_EQ(decoders.step(1), -1);
  EXPECT_EQ(decoders.step(1), -1);
  EXPECT_EQ(decoders.step(1), 16);
}

TEST(Speculator, CountsTheExpertsThatMoreRowsReadAndTheStateThatTheyRisk) {
  const int64_t dense = guesses_run(kDense, 1, 0.7F);
  const StepCosts experts{.dense_weights = 2, .expert_weights = 128, .chosen_share = 1.0 / 16, .row = 1};
  EXPECT_LT(guesses_run(experts, 1, 0.7F), dense);
  EXPECT_GT(guesses_run(experts, 1, 0.98F), 0);
  EXPECT_LT(guesses_run(StepCosts{.dense_weights = 10, .row = 1, .state = 0.1}, 1, 0.7F), dense);
}

}  // namespace
}  // namespace lockstep
