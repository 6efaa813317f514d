#include <algorithm>

#include "engine/decoding/generation.h"

namespace lockstep {
namespace {

// Below this, logits divided by the temperature could overflow, and the draw is the largest anyway.
constexpr float kColdestTemperature = 1e-5;

// The request's n samples, greedy or drawn. They share their prompt through the prefix cache.
class Sampling final : public Generation {
 public:
  Sampling(const Setting& setting, Request request, OnText on_text)
      : Generation(setting, std::move(request)), on_text_(std::move(on_text)) {
    samples_.reserve(decoding().n);
    for (int32_t index = 0; index < decoding().n; ++index) {
      samples_.push_back({start_, start_.finished() ? Scheduler::Handle() : add_sequence(index, 1)});
    }
    unfinished_ = start_.finished() ? 0 : decoding().n;
  }

  int64_t unfinished_sequences() const override { return unfinished_; }

  bool awaits(const SampleOwner& owner) const override {
    return owner.guesses_before == 0 || samples_[owner.index].checked_guesses.has_value();
  }

  std::vector<Guess> guess(int32_t index, const GuessLimits& limits) override {
    Sample& sample = samples_[index];
    const int64_t room = std::ssize(request_.prompt) + decoding().max_tokens - 1 - sample.sequence->length();
    if (room == 0 || !sample.may_guess) return {};
    if (!sample.guesser) sample.guesser = setting_.context.guesser->follow(request_, index);
    // Where the run ends in a placeholder, the first guess is for that, and only leads to the others.
    const int64_t unknown = sample.sequence->length() - sample.hypothesis.history().size();
    const auto most = static_cast<int32_t>(unknown + std::min<int64_t>(limits.most, room));
    std::vector<Guess> guesses = sample.guesser->guess(sample.hypothesis, {most, limits.least_chance});
    guesses.erase(guesses.begin(), guesses.begin() + std::min(unknown, std::ssize(guesses)));
    return guesses;
  }

 private:
  struct Sample {
    Hypothesis hypothesis;
    Scheduler::Handle sequence;  // Null once finished.
    CountTables::Claim claim;
    std::unique_ptr<SampleGuesser> guesser;
    // While the answers for its guesses are awaited: how many of them have a sample request.
    std::optional<int32_t> checked_guesses;
    bool may_guess = true;
  };

  void request_next(const Scheduler::Output& output, int32_t row, StepSamples& step) override {
    auto& [hypothesis, sequence, claim, guesser, checked_guesses, may_guess] = samples_[output.index];
    if (!sequence) return;  // The step ran ahead, and the token before this row turned out to be the last.
    if (checked_guesses) return;  // The row of a guess, which was dealt with along with the first.
    const Decoding& d = decoding();
    const bool greedy = d.temperature < kColdestTemperature || d.top_k == 1 || d.top_p == 0;
    add_sample_request(
        {.seed = d.seed,
         .row = row,
         .sample = static_cast<uint32_t>(output.index),
         .position = static_cast<uint32_t>(output.position + 1),
         .temperature = greedy ? 0 : d.temperature,
         .top_k = greedy || d.top_k >= setting_.context.vocab ? 0 : static_cast<int32_t>(d.top_k),
         .top_p = greedy ? 1 : d.top_p,
         .min_p = d.min_p,
         .alternatives = alternative_count(d.logprobs.value_or(0)),
         .table =
             setting_.tables.bring_up_to_date(claim, hypothesis.counts(), hypothesis.history(), step.batch),
         .penalties = hypothesis.counts().penalties()},
        {output.request_id, output.index}, &hypothesis, step);
    if (!sequence->guesses.empty()) checked_guesses = request_after_guesses(samples_[output.index], step);
    // A placeholder gives the sequence work for the next step. The answer replaces it.
    if (step.next_may_run_ahead && hypothesis.length() + 1 < d.max_tokens)
      sequence->tokens.push_back(sampled_token(step.batch.requests.size() - 1));
  }

  // Follows the step's latest request with one for the row of each guess, as if it and those before it were
  // right. Returns how many: it stops at a guess that the mask forbids or that would end the output.
  int32_t request_after_guesses(const Sample& sample, StepSamples& step) {
    Hypothesis ahead = sample.hypothesis;
    SampleOwner owner = step.owners.back();
    try {
      for (const int32_t token : sample.sequence->guesses) {
        SampleRequest request = step.batch.requests.back();
        if (request.mask != kNoMask && !mask_allows(std::span(step.batch.masks).subspan(request.mask), token))
          break;
        ahead.append_guess(token);
        if (ahead.finished()) break;
        ++request.row;
        ++request.position;
        ++owner.guesses_before;
        add_sample_request(request, owner, &ahead, step);
      }
    } catch (const GrammarError&) {
      return step.owners.back()
          .guesses_before;  // If the sample really gets that far, it meets the error itself.
    }
    return owner.guesses_before;
  }

  void answer_next(const SampleOwner& owner, const Candidate& result,
                   std::span<const Candidate> alternatives) override {
    auto& [hypothesis, sequence, claim, guesser, checked_guesses, may_guess] = samples_[owner.index];
    const int32_t accepted = owner.guesses_before;
    if (checked_guesses && (accepted == *checked_guesses || result.token != sequence->guesses[accepted])) {
      setting_.scheduler.settle(*sequence, accepted);
      checked_guesses.reset();
    }
    const int64_t position = std::ssize(request_.prompt) + hypothesis.length();
    if (position == sequence->length()) sequence->tokens.push_back({});
    sequence->tokens.set(position, result.token);
    hypothesis.append(result, alternatives);
    if (on_text_ && owner.index == 0) {
      const std::string text = hypothesis.final_text_from(streamed_bytes_);
      if (!text.empty()) on_text_(text);
      streamed_bytes_ += std::ssize(text);
    }
    if (hypothesis.finished()) {
      sequence.reset();
      guesser.reset();
      if (setting_.context.guesser != nullptr) setting_.context.guesser->note_output(hypothesis);
      --unfinished_;
    }
  }

  // A GPU hides a run's later rows from its earlier ones by weights of zero, so a guess that overflows turns
  // them all to NaN, and their keys, values and state too.
  bool retry_without_guesses(const SampleOwner& owner) override {
    Sample& sample = samples_[owner.index];
    if (!sample.checked_guesses) return false;
    sample.checked_guesses.reset();
    sample.may_guess = false;
    setting_.scheduler.start_over(*sample.sequence);
    return true;
  }

  std::vector<Completion> take_completions() override {
    std::vector<Completion> completions;
    completions.reserve(samples_.size());
    for (const Sample& sample : samples_) completions.push_back(sample.hypothesis.completion());
    return completions;
  }

  std::vector<Sample> samples_;
  int64_t unfinished_ = 0;
  OnText on_text_;
  int64_t streamed_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Generation> start_sampling(const Generation::Setting& setting, Request request,
                                           Generation::OnText on_text) {
  return std::make_unique<Sampling>(setting, std::move(request), std::move(on_text));
}

}  // namespace lockstep
