#pragma once

#include <rapidcheck.h>

#include <functional>
#include <random>

#include "engine/toy_model.h"

namespace lockstep {

// Makes up options and requests for the toy model.
class RandomJob {
 public:
  explicit RandomJob(uint32_t seed) : random_(seed) {}

  int32_t between(int32_t lowest, int32_t highest) { return lowest + random_() % (highest - lowest + 1); }

  SchedulerOptions cramped_options() {
    SchedulerOptions options;
    const int32_t batch = between(1, 9);
    const int32_t outputs = between(1, 12);
    const int32_t pages = kLongest / kPageTokens;
    options.limits = {between(1, 70), batch, outputs, 2 * outputs, kLongest, between(pages, 8 * pages)};
    const GroupSize few_pages{between(pages, 4 * pages), between(0, 8)};
    const GroupSize few_slots{batch + between(1, 4), between(0, 4)};
    const bool prefix_reuse = between(0, 3) > 0;
    const int32_t window = between(2, 50);
    const auto least = static_cast<int32_t>(window_pages(window));
    const GroupSize few_window_pages{between(least, 4 * least), between(0, 8)};
    const auto toy = static_cast<Toy>(between(0, 4));
    options.cache = caches_of(toy, few_pages, few_window_pages, few_slots, prefix_reuse, window);
    if (toy == Toy::Alternating) options.limits.page_entries += pages;
    if (between(0, 2) == 0) options.short_length = between(1, 70);
    options.fixed_batches = between(0, 7) == 0;
    return options;
  }

  // Most prompts begin as an earlier one does.
  Request request() {
    Request request;
    if (!prompts_.empty() && between(0, 3) > 0) request.prompt = prompts_[random_() % prompts_.size()];
    if (between(0, 2) > 0) request.prompt.resize(std::min<size_t>(request.prompt.size(), between(0, 64)));
    for (int32_t more = between(request.prompt.empty() ? 1 : 0, 30); more > 0 && request.prompt.size() < 70;
         --more) {
      request.prompt.push_back(between(0, kVocab - 1));
    }
    prompts_.push_back(request.prompt);
    Decoding& d = request.decoding;
    d.max_tokens = between(0, 5) == 0 ? kLongest - std::ssize(request.prompt) : between(0, 20);
    d.ignore_eos = between(0, 1) == 1;
    d.n = between(1, 3);
    if (between(0, 3) == 0) d.beam_width = between(3, 6);
    if (between(0, 3) == 0) d.prompt_logprobs = between(0, 2);
    if (between(0, 3) == 0) d.logprobs = between(0, 2);
    if (between(0, 1) == 0) request.first_scored = between(1, static_cast<int32_t>(request.prompt.size()));
    d.seed = prompts_.size();
    if (between(0, 1) == 0) d.repetition_penalty = 1.3F;
    if (between(0, 1) == 0) d.presence_penalty = 0.7F;
    if (between(0, 1) == 0) d.frequency_penalty = -0.1F;
    if (between(0, 2) == 0) d.logit_bias = {{between(0, kVocab - 1), 0.3F}};
    if (between(0, 2) == 0) d.bad_phrases = {{between(0, kVocab - 1)}};
    return request;
  }

  // Submits the requests a few at a time between steps. Each must get one result, and leave no block in use.
  void trickle(Engine& engine, const std::vector<Request>& requests,
               const std::function<void(size_t, const Result&)>& check) {
    size_t submitted = 0;
    size_t answered = 0;
    for (int steps = 0; answered < requests.size() || !engine.idle(); ++steps, engine.step()) {
      RC_ASSERT(steps < 200000);
      for (; submitted < requests.size() && between(0, 2) > 0; ++submitted) {
        engine.submit(requests[submitted], [&, i = submitted](const Result& result) {
          check(i, result);
          ++answered;
        });
      }
    }
    RC_ASSERT(answered == requests.size());
    RC_ASSERT(engine.cache_blocks_in_use() == 0);
  }

 private:
  std::mt19937 random_;
  std::vector<Tokens> prompts_;
};

// Under any rules an output may stop early. So the forecast expects that of those that ignore the end token
// too, and its errors have them preempted.
class IdleRules final : public ExtraRules {
 public:
  float occurrence_penalty() const override { return 0; }
  bool stops(const History&) const override { return false; }
};

}  // namespace lockstep
