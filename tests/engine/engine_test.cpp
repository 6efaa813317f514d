// Scheduling and decoding, on the toy model.
#include "engine/engine.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <map>

#include "engine/random_job.h"
#include "engine/toy_model.h"

namespace lockstep {
namespace {

// What a request without beams must give, worked out with no cache.
std::vector<Tokens> expected_samples(const Request& request) {
  std::vector<Tokens> samples(request.decoding.n);
  for (uint32_t sample = 0; sample < samples.size(); ++sample) {
    uint64_t state = 0;
    for (const int32_t token : request.prompt) state = mix(state, token);
    Tokens& tokens = samples[sample];
    while (std::ssize(tokens) < request.decoding.max_tokens) {
      state = mix(state, tokens.emplace_back(draw(state, sample, request.prompt.size() + tokens.size())));
      if (tokens.back() == kEndToken && !request.decoding.ignore_eos) break;
    }
  }
  return samples;
}

std::vector<Tokens> tokens_of(const Result& result) {
  std::vector<Tokens> all;
  all.reserve(result.completions.size());
  for (const Completion& completion : result.completions) all.push_back(completion.tokens);
  return all;
}

void check_result(const Request& request, const Result& result) {
  RC_ASSERT(result.error.empty());
  const bool beams = request.decoding.beam_width > 1;
  RC_ASSERT(tokens_of(result) == (beams ? tokens_of(Rig(roomy(Toy::Recurrent)).engine.generate({request})[0])
                                        : expected_samples(request)));
  RC_ASSERT(result.prompt_scores.size() ==
            (request.decoding.prompt_logprobs ? request.prompt.size() - request.first_scored : 0));
  uint64_t state = 0;
  for (int64_t i = 0; request.decoding.prompt_logprobs && i < std::ssize(request.prompt); ++i) {
    if (i >= request.first_scored)
      RC_ASSERT(result.prompt_scores[i - request.first_scored].logprob ==
                logprob_of(state, request.prompt[i]));
    state = mix(state, request.prompt[i]);
  }
}

// Each draw's penalties, biases and bans, by docs/requests.md. The request's seed must be its own.
void check_edits(const Request& request, const ToyRunner& runner) {
  const Decoding& d = request.decoding;
  const std::vector<Tokens> samples = expected_samples(request);
  for (uint32_t sample = 0; sample < samples.size(); ++sample) {
    std::map<int32_t, float> generated;
    for (size_t length = 0; length < samples[sample].size(); ++generated[samples[sample][length++]]) {
      ToyRunner::Edits expected;
      for (const int32_t token : request.prompt) {
        if (d.repetition_penalty != 1) expected[token] = {d.repetition_penalty, 0};
      }
      for (const auto& [token, times] : generated) {
        if (d.repetition_penalty != 1 || d.presence_penalty != 0 || d.frequency_penalty != 0)
          expected[token] = {d.repetition_penalty, -d.presence_penalty - d.frequency_penalty * times};
      }
      for (const auto& [token, bias] : d.logit_bias)
        expected.try_emplace(token, 1, 0).first->second.second += bias;
      for (const Tokens& word : d.bad_phrases)
        expected.try_emplace(word[0], 1, 0).first->second.second = -INFINITY;
      RC_ASSERT(runner.edits.at({d.seed, sample, request.prompt.size() + length}) == expected);
    }
  }
}

TEST(Scheduler, AnswersEveryRequestRightlyAndLeaksNothing) {
  int64_t preemptions = 0;
  int64_t reused = 0;
  EXPECT_TRUE(rc::check([&] {
    RandomJob job(*rc::gen::resize(100, rc::gen::arbitrary<uint32_t>()));
    SchedulerOptions options = job.cramped_options();
    const int style = job.between(0, 2);  // As a CPU, a GPU that runs a step ahead, or a pipeline of three.
    if (style == 2) options.micro_batches = 3;
    const IdleRules rules;
    Rig rig(options, style == 2 ? 3 : 1, style == 1);
    if (job.between(0, 1) == 0) rig.engine.apply_rules(rules);

    std::vector<Request> requests(job.between(1, 25));
    for (Request& request : requests) request = job.request();
    job.trickle(rig.engine, requests, [&](size_t i, const Result& result) {
      check_result(requests[i], result);
      if (requests[i].decoding.beam_width == 1) check_edits(requests[i], rig.runner);
    });
    preemptions += rig.engine.stats().preemptions;
    reused += rig.engine.stats().reused_tokens;
  }));
  EXPECT_GT(preemptions, 0);
  EXPECT_GT(reused, 0);
}

TEST(Scheduler, StarvesNoLongRequestUnderAnEndlessStreamOfShortOnes) {
  SchedulerOptions options = roomy(Toy::Attention, 8);
  options.cache.groups[CacheKind::Pages].blocks = kLongest / kPageTokens;  // The long one needs them all.
  Rig rig(options);
  const Request brief{{1, 2, 3}, {.max_tokens = 5, .ignore_eos = true}};
  bool answered = false;
  for (int step = 0; step < 200 && !answered; ++step, rig.engine.step()) {
    if (step == 20)
      rig.engine.submit({Tokens(80, 1), {.max_tokens = 16, .ignore_eos = true}},
                        [&](const Result&) { answered = true; });
    while (rig.engine.wants_requests()) rig.engine.submit(brief, [](const Result&) {});
  }
  EXPECT_TRUE(answered);
}

TEST(Scheduler, HoldsOnlyAWindowAndAStepOfALongSequence) {
  const SchedulerOptions options = roomy(Toy::Window);
  Rig rig(options);
  const Request request{Tokens(3000, 1), {.max_tokens = 200, .ignore_eos = true}};
  std::vector<Tokens> found;
  rig.engine.submit(request, [&](const Result& result) { found = tokens_of(result); });
  int64_t most = 0;
  for (; !rig.engine.idle(); rig.engine.step())
    most = std::max<int64_t>(most, rig.engine.cache_blocks_in_use());
  EXPECT_EQ(found, expected_samples(request));
  EXPECT_EQ(most,
            2 + options.limits.rows / kPageTokens);  // A run begins a page, and sees 19 tokens before it.
}

TEST(Scheduler, ComputesASequenceAgainOnceWhenItTurnsLong) {
  SchedulerOptions options = roomy(Toy::Attention);
  options.short_length = 40;
  // The last token of an output does not run, so 31 + 10 tokens stay short.
  for (const auto& [prompt, again] : {std::pair{31, 0}, {32, 40}, {40, 40}, {41, 0}}) {
    Rig rig(options);
    rig.engine.generate({{Tokens(prompt, 1), {.max_tokens = 10, .ignore_eos = true}}});
    EXPECT_EQ(rig.engine.stats().computed_tokens, prompt + 9 + again) << prompt;
  }
}

TEST(Engine, SamplesNothingFromAStepThatRanPastASamplesEnd) {
  const Request request{{1, 2, 3}, {.max_tokens = 60, .n = 4}};
  const std::vector<Tokens> expected = expected_samples(request);
  const auto [shortest, longest] = std::ranges::minmax_element(expected, {}, &Tokens::size);
  ASSERT_LT(shortest->size() + 1, longest->size());
  const uint32_t sample = shortest - expected.begin();
  const uint32_t past_the_end = request.prompt.size() + shortest->size();
  int64_t generated = 0;
  for (const Tokens& tokens : expected) generated += std::ssize(tokens);

  for (const int32_t failure : {kNonFiniteLogits, kAllBanned}) {
    Rig rig(roomy(Toy::Attention), 1, true);
    rig.runner.failures[{sample, past_the_end}] = failure;
    EXPECT_EQ(tokens_of(rig.engine.generate({request})[0]), expected);
    EXPECT_EQ(rig.engine.stats().generated_tokens, generated);

    rig.runner.failures[{sample, past_the_end - 1}] = failure;
    EXPECT_NE(rig.engine.generate({request})[0].error, "");
  }
}

TEST(Engine, RunsAheadOfARequestWithPenaltiesAndStillCountsItsLatestToken) {
  const Request penalized{{1}, {.max_tokens = 20, .seed = 1, .frequency_penalty = 1, .ignore_eos = true}};
  Rig rig(roomy(Toy::Hybrid), 1, true);
  rig.engine.generate({penalized, {{2}, {.max_tokens = 20, .ignore_eos = true}}});
  EXPECT_EQ(rig.runner.steps_run_ahead, 19);
  check_edits(penalized, rig.runner);
}

TEST(Engine, SendsOneCountForEachTokenWhileSamplesComeAndGo) {
  for (const auto& [depth, runs_ahead] : {std::pair{1, false}, {1, true}, {3, false}}) {
    SchedulerOptions options = roomy(Toy::Attention, 6);
    options.micro_batches = depth;
    Rig rig(options, depth, runs_ahead);
    std::vector<Request> requests;
    int64_t expected = 0;
    for (int32_t i = 0; i < 20; ++i) {
      const int64_t length = 2 + i * 17 % 60;
      requests.push_back(
          {{1, 2, 3, 1}, {.max_tokens = length, .n = 2, .repetition_penalty = 2, .ignore_eos = true}});
      expected += 2 * (3 + length - 1);  // The prompt's distinct tokens, and each later one but the last.
    }
    rig.engine.generate(requests);
    EXPECT_EQ(rig.runner.tables_cleared, 40) << depth;
    EXPECT_EQ(rig.runner.entries_sent, expected) << depth;
  }
}

class AnyModel : public testing::TestWithParam<Toy> {};

TEST_P(AnyModel, ComputesASharedHeaderOnce) {
  constexpr int kHeader = 10 * kPageTokens;
  std::vector<Request> requests;
  for (int32_t i = 0; i < kVocab * kVocab; ++i) {
    Request& request = requests.emplace_back(Request{Tokens(kHeader, 1), {.max_tokens = 1}});
    request.prompt.insert(request.prompt.end(), {i / kVocab, i % kVocab, 1});
  }
  Rig rig(roomy(GetParam()));
  rig.engine.generate(requests);
  EXPECT_EQ(rig.engine.stats().computed_tokens, kHeader + 3 * std::ssize(requests));
}

TEST_P(AnyModel, RunsOnlyThePromptsLastTokenAgainForEachSample) {
  Rig rig(roomy(GetParam(), 4));
  rig.engine.generate({{Tokens(41, 2), {.max_tokens = 1, .n = 10}}});
  EXPECT_EQ(rig.engine.stats().computed_tokens, 40 + 10);
}

// The longer context is more than the cache may keep idle.
TEST_P(AnyModel, RunsOnlyTheContextsLastTokenAgainForEachContinuation) {
  for (const auto& [context, batch] : {std::pair{41, 1}, {41, 16}, {2001, 1}, {2001, 4}}) {
    std::vector<Request> requests;
    for (int32_t i = 0; i < kVocab; ++i) {
      Request& request = requests.emplace_back(
          Request{Tokens(context, 2), {.max_tokens = 0, .prompt_logprobs = 0}, context});
      request.prompt.insert(request.prompt.end(), {i, 3, 4});
    }
    Rig rig(roomy(GetParam(), batch));
    rig.engine.generate(requests);
    EXPECT_EQ(rig.engine.stats().computed_tokens, context - 1 + kVocab * 3) << context << " " << batch;
  }
}

TEST_P(AnyModel, RunsThePromptOnceForAllBeams) {
  Rig rig(roomy(GetParam()));
  rig.engine.generate({{Tokens(41, 2), {.max_tokens = 6, .ignore_eos = true, .beam_width = 4}}});
  EXPECT_EQ(rig.engine.stats().computed_tokens, 41 + 5 * 4);
}

TEST_P(AnyModel, GivesAFinishedRowsPlaceAwayAtOnce) {
  std::vector<Request> requests = {{{1}, {.max_tokens = 30, .ignore_eos = true}}};
  requests.resize(11, {{2}, {.max_tokens = 3, .ignore_eos = true}});
  Rig rig(roomy(GetParam(), 2));
  rig.engine.generate(requests);
  EXPECT_EQ(rig.engine.stats().steps, 30);
}

INSTANTIATE_TEST_SUITE_P(Scheduler, AnyModel,
                         testing::Values(Toy::Attention, Toy::Recurrent, Toy::Hybrid, Toy::Window,
                                         Toy::Alternating));

}  // namespace
}  // namespace lockstep
