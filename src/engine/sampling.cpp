#include <algorithm>

#include "engine/generation.h"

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
    for (int32_t lane = 0; lane < decoding().n; ++lane) {
      samples_.push_back({start_, start_.finished() ? Scheduler::Handle() : add_sequence(lane, 1)});
    }
    unfinished_ = start_.finished() ? 0 : decoding().n;
  }

  int64_t unfinished_sequences() const override { return unfinished_; }

 private:
  struct Sample {
    Hypothesis hypothesis;
    Scheduler::Handle sequence;  // Null once finished.
  };

  bool ask_next(Sequence& sequence, int32_t row, bool may_chain, Choices& choices,
                std::vector<Ticket>& tickets) override {
    const Decoding& d = decoding();
    const int64_t index = sequence.length() - std::ssize(request_.prompt);
    const bool greedy = d.temperature < kColdestTemperature || d.top_k == 1 || d.top_p == 0;
    add_choice({.seed = d.seed,
                .row = row,
                .sample = static_cast<uint32_t>(sequence.lane),
                .position = static_cast<uint32_t>(sequence.length()),
                .temperature = greedy ? 0 : d.temperature,
                .top_k = greedy || d.top_k >= setting_.context.vocab ? 0 : static_cast<int32_t>(d.top_k),
                .top_p = greedy ? 1 : d.top_p,
                .min_p = d.min_p,
                .alternatives = alternative_count(d.logprobs.value_or(0))},
               samples_[sequence.lane].hypothesis, index, choices);
    tickets.push_back({Ticket::Purpose::NextToken, sequence.lane});
    if (index + 1 == d.max_tokens) return true;
    if (!may_chain || Hypothesis::edits_need_history(d)) return false;
    sequence.tokens.push_back(chosen_token(choices.choices.size() - 1));
    return true;
  }

  bool awaits(const Ticket& ticket) const override {
    return ticket.purpose != Ticket::Purpose::NextToken || !samples_[ticket.lane].hypothesis.finished();
  }

  void answer_next(const Ticket& ticket, const Candidate& result,
                   std::span<const Candidate> alternatives) override {
    auto& [hypothesis, sequence] = samples_[ticket.lane];
    const int64_t position = std::ssize(request_.prompt) + hypothesis.length();
    if (position == sequence->length()) sequence->tokens.push_back({});
    sequence->tokens.set(position, result.token);
    hypothesis.append(result, alternatives);
    if (on_text_ && ticket.lane == 0) {
      const std::string text = hypothesis.final_text_from(told_);
      if (!text.empty()) on_text_(text);
      told_ += std::ssize(text);
    }
    if (hypothesis.finished()) {
      sequence.reset();
      --unfinished_;
    }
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
  int64_t told_ = 0;
};

}  // namespace

std::unique_ptr<Generation> start_sampling(const Generation::Setting& setting, Request request,
                                           Generation::OnText on_text) {
  return std::make_unique<Sampling>(setting, std::move(request), std::move(on_text));
}

}  // namespace lockstep
