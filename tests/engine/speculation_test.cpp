// Guesses change no result, whatever they are.
#include <gtest/gtest.h>

#include "engine/random_job.h"
#include "engine/speculation/lookup_guesser.h"
#include "engine/toy_model.h"

namespace lockstep {
namespace {

enum class Manner { Right, Wrong, RightThenWrong, EndsEarly, Random, Changeable };

// It knows each sample's output, by the request's seed, and always gives as many guesses as it may.
class Oracle final : public Guesser {
 public:
  Oracle(const std::vector<Request>& requests, const std::vector<Result>& results, Manner manner)
      : manner_(manner) {
    for (size_t i = 0; i < requests.size(); ++i) results_[requests[i].decoding.seed] = results[i];
  }

  std::unique_ptr<SampleGuesser> follow(const Request& request, int32_t index) override {
    const Result& result = results_.at(request.decoding.seed);
    return std::make_unique<Follower>(*this,
                                      result.error.empty() ? result.completions.at(index).tokens : Tokens());
  }

  void note_output(const Hypothesis&) override {}

 private:
  class Follower final : public SampleGuesser {
   public:
    Follower(Oracle& oracle, Tokens output) : oracle_(oracle), output_(std::move(output)) {}

    std::vector<Guess> guess(const Hypothesis& hypothesis, const GuessLimits& limits) override {
      std::vector<Guess> guesses(limits.most, {kEndToken, 1});
      for (int64_t i = 0; i < limits.most && hypothesis.length() + i < std::ssize(output_); ++i)
        guesses[i].token = output_[hypothesis.length() + i];
      oracle_.spoil(guesses);
      return guesses;
    }

   private:
    Oracle& oracle_;
    Tokens output_;
  };

  void spoil(std::vector<Guess>& guesses) {
    const Manner manner = manner_ == Manner::Changeable ? static_cast<Manner>(random_() % 5) : manner_;
    if (manner_ == Manner::Changeable) guesses.resize(1 + random_() % guesses.size());
    int32_t& some = guesses[random_() % guesses.size()].token;
    if (manner == Manner::RightThenWrong) some = (some + 1) % kVocab;
    if (manner == Manner::EndsEarly) some = kEndToken;
    for (Guess& guess : guesses) {
      if (manner == Manner::Wrong) guess.token = (guess.token + 1) % kVocab;
      if (manner == Manner::Random) guess.token = static_cast<int32_t>(random_() % kVocab);
    }
  }

  Manner manner_;
  std::map<uint64_t, Result> results_;
  std::mt19937 random_{1};
};

std::vector<float> numbers_in(const std::vector<ScoredToken>& scores) {
  std::vector<float> numbers;
  for (const ScoredToken& score : scores) {
    numbers.push_back(score.logprob);
    for (const Candidate& other : score.alternatives)
      numbers.insert(numbers.end(), {static_cast<float>(other.token), other.logprob});
  }
  return numbers;
}

auto contents_of(const Result& result) {
  std::vector<std::tuple<Tokens, std::string, bool, std::vector<float>>> completions;
  completions.reserve(result.completions.size());
  for (const Completion& one : result.completions)
    completions.emplace_back(one.tokens, one.text, one.finish_reason == FinishReason::Stop,
                             numbers_in(one.scores));
  return std::tuple(result.error, completions, numbers_in(result.prompt_scores));
}

// With the fields whose effect depends on the tokens before.
Request intricate_request(RandomJob& job) {
  Request request = job.request();
  Decoding& d = request.decoding;
  if (d.beam_width > 1) return request;
  const auto token = [&] { return job.between(0, kVocab - 1); };
  if (job.between(0, 3) == 0) d.min_tokens = job.between(0, static_cast<int32_t>(d.max_tokens));
  if (job.between(0, 3) == 0) d.bad_phrases.push_back({token(), token()});
  if (job.between(0, 3) == 0) d.no_repeat_ngram_size = job.between(2, 3);
  if (job.between(0, 3) == 0) d.stop = {"ca", "dda"};
  if (job.between(0, 5) == 0) d.stop_token_ids = {token()};
  if (job.between(0, 5) == 0) d.allowed_tokens = {1, 2, 3, 4};
  if (job.between(0, 3) == 0)
    d.grammar = {.kind = GrammarSpec::Kind::Regex, .source = "(abc[ad]{1,3}b){2,5}"};
  return request;
}

std::vector<Result> plain_results(const std::vector<Request>& requests) {
  Rig rig(roomy(Toy::Recurrent));
  rig.runner.heeds_edits = true;
  return rig.engine.generate(requests);
}

TEST(Speculation, ChangesNoResultAndLeaksNothingUnderHostileGuesses) {
  std::map<std::pair<int, bool>, EngineStats> totals;  // By style, and whether there is recurrent state.
  int64_t preemptions = 0;
  const auto check_job = [&](uint32_t seed) {
    RandomJob job(seed);
    SchedulerOptions options = job.cramped_options();
    // A cramped cache seldom has room for guesses.
    for (const CacheKind kind : kCacheKinds) options.cache.groups[kind].blocks *= job.between(1, 3);
    options.limits.outputs *= job.between(1, 4);
    options.limits.samples = 2 * options.limits.outputs;
    const int style = job.between(0, 2);  // As a CPU, a GPU that runs a step ahead, or a pipeline of three.
    if (style == 2) options.micro_batches = 3;

    std::vector<Request> requests(job.between(1, 12));
    for (Request& request : requests) request = intricate_request(job);
    const std::vector<Result> expected = plain_results(requests);

    const IdleRules rules;
    Rig rig(options, style == 2 ? 3 : 1, style == 1);
    rig.runner.heeds_edits = true;
    if (job.between(0, 1) == 0) rig.engine.apply_rules(rules);
    const int manner = job.between(0, 7);
    rig.engine.speculate(
        manner == 7 ? make_lookup_guesser(kVocab, &rig.tokenizer)
                    : std::make_unique<Oracle>(requests, expected, static_cast<Manner>(std::min(manner, 5))),
        std::nullopt);

    job.trickle(rig.engine, requests, [&](size_t i, const Result& result) {
      RC_ASSERT(contents_of(result) == contents_of(expected[i]));
    });
    EngineStats& total = totals[{style, options.cache.groups[CacheKind::Slots].blocks > 0}];
    total.guessed_tokens += rig.engine.stats().guessed_tokens;
    total.accepted_tokens += rig.engine.stats().accepted_tokens;
    preemptions += rig.engine.stats().preemptions;
  };
  EXPECT_TRUE(rc::check([&] {
    const uint32_t seed = *rc::gen::resize(100, rc::gen::arbitrary<uint32_t>());
    for (uint32_t i = 0; i < 5; ++i) check_job(seed + i);
  }));
  EXPECT_EQ(totals.size(), 6U);
  for (const auto& [kind, total] : totals) {
    EXPECT_GT(total.accepted_tokens, 100);
    EXPECT_GT(total.guessed_tokens - total.accepted_tokens, 100);
  }
  EXPECT_GT(preemptions, 0);
}

struct Trial {
  SchedulerOptions options;
  std::vector<Request> requests;
  Manner manner = Manner::Right;
  std::optional<StepCosts> costs;
  int depth = 1;
  bool runs_ahead = false;
  int64_t steps_run_ahead = 0;  // Set by run().

  EngineStats run() {
    for (size_t i = 0; i < requests.size(); ++i) requests[i].decoding.seed = i;
    const std::vector<Result> expected = plain_results(requests);
    options.micro_batches = depth;
    Rig rig(options, depth, runs_ahead);
    rig.runner.heeds_edits = true;
    rig.engine.speculate(std::make_unique<Oracle>(requests, expected, manner), costs);
    const std::vector<Result> results = rig.engine.generate(requests);
    for (size_t i = 0; i < results.size(); ++i) EXPECT_EQ(contents_of(results[i]), contents_of(expected[i]));
    steps_run_ahead = rig.runner.steps_run_ahead;
    return rig.engine.stats();
  }
};

Request of_length(int64_t tokens) { return {{1, 2, 3}, {.max_tokens = tokens, .ignore_eos = true}}; }

class AnyCache : public testing::TestWithParam<Toy> {};

TEST_P(AnyCache, RightGuessesSaveAStepEachAndComputeNothingTwice) {
  const EngineStats stats = Trial{roomy(GetParam()), {of_length(1 + 4 * 17)}}.run();
  EXPECT_EQ(stats.steps, 1 + 4);  // The prompt's, and then 16 guesses in each.
  EXPECT_EQ(stats.accepted_tokens, 4 * 16);
  EXPECT_EQ(stats.generated_tokens, 1 + 4 * 17);
  EXPECT_EQ(stats.computed_tokens, 3 + 4 * 17);
}

TEST_P(AnyCache, WrongGuessesCostNoStep) {
  const EngineStats stats = Trial{roomy(GetParam()), {of_length(80)}, Manner::Wrong}.run();
  EXPECT_EQ(stats.steps, 80);
  EXPECT_GT(stats.guessed_tokens, 0);
  EXPECT_EQ(stats.accepted_tokens, 0);
}

TEST_P(AnyCache, GuessesLeaveASharedHeaderCached) {
  Trial trial{.options = roomy(GetParam(), 1), .manner = Manner::Wrong};
  trial.options.cache = caches_of(GetParam(), {64, 32}, {64, 32}, {4, 2}, true, 20);
  trial.requests.resize(3, {Tokens(33, 1), {.max_tokens = 60, .ignore_eos = true}});
  EXPECT_EQ(trial.run().reused_tokens, 2 * 32);
}

INSTANTIATE_TEST_SUITE_P(Speculation, AnyCache,
                         testing::Values(Toy::Attention, Toy::Recurrent, Toy::Hybrid, Toy::Window,
                                         Toy::Alternating));

// Every output runs to max_tokens, so the forecast is right, and only guesses could make it wrong.
TEST(Speculation, PreemptsNothingInAShortCache) {
  int64_t accepted = 0;
  EXPECT_TRUE(rc::check([&] {
    RandomJob job(*rc::gen::resize(100, rc::gen::arbitrary<uint32_t>()));
    const auto toy = static_cast<Toy>(job.between(0, 4));
    const int style = job.between(0, 2);
    Trial trial{.options = roomy(toy, 8),
                .manner = static_cast<Manner>(job.between(0, 5)),
                .depth = style == 2 ? 3 : 1,
                .runs_ahead = style == 1};
    trial.options.cache =
        caches_of(toy, {job.between(8, 30)}, {job.between(6, 20)}, {job.between(9, 12)}, false, 20);
    for (int32_t i = 0; i < 16; ++i) trial.requests.push_back(of_length(job.between(2, 90)));
    const EngineStats stats = trial.run();
    RC_ASSERT(stats.preemptions == 0);
    accepted += stats.accepted_tokens;
  }));
  EXPECT_GT(accepted, 0);
}

TEST(Speculation, GuessesBehindAPlaceholderAndThenWaits) {
  Trial trial{.options = roomy(Toy::Hybrid), .requests = {of_length(1 + 4 * 17)}, .runs_ahead = true};
  EXPECT_EQ(trial.run().steps, 1 + 4);
  EXPECT_EQ(trial.steps_run_ahead, 1);
}

TEST(Speculation, RunsAheadAsEverWhereGuessesCannotPayForTheWait) {
  Trial trial{.options = roomy(Toy::Attention),
              .requests = {of_length(40)},
              .costs = StepCosts{.dense_weights = 100, .row = 1, .interruption = 2000},
              .runs_ahead = true};
  EXPECT_EQ(trial.run().guessed_tokens, 0);
  EXPECT_EQ(trial.steps_run_ahead, 39);
}

}  // namespace
}  // namespace lockstep
