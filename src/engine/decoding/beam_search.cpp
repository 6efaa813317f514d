#include <algorithm>
#include <cmath>

#include "engine/decoding/generation.h"

namespace lockstep {
namespace {

// Scored as docs/requests.md says. Each beam is a sequence of its own, which the scheduler may run or preempt
// apart from the others; the search advances once all have answered.
class BeamSearch final : public Generation {
 public:
  BeamSearch(const Setting& setting, Request request)
      : Generation(setting, std::move(request)),
        width_(decoding().beam_width),
        considered_(count_considered()) {
    beams_.push_back({start_, 0, add_sequence(0, width_)});
  }

  int64_t unfinished_sequences() const override { return beams_.empty() ? 0 : width_; }

 private:
  struct Beam {
    Hypothesis hypothesis;
    double sum = 0;  // Of its tokens' edited log-probabilities.
    Scheduler::Handle sequence;
    std::vector<Candidate> ranked_tokens;
    std::vector<Candidate> alternatives;
  };
  struct Extension {
    size_t parent = 0;
    Candidate token;
    double sum = 0;
  };
  struct Finished {
    double score = 0;
    Hypothesis hypothesis;
  };

  // How many extensions (a beam with one more token) a step looks at: enough to fill the width with beams
  // that go on, even if every beam's best tokens are end tokens.
  size_t count_considered() const {
    const size_t ends =
        decoding().stop_token_ids.size() + (decoding().ignore_eos ? 0 : setting_.context.end_tokens.size());
    return std::min<size_t>(std::max<size_t>(2, 1 + ends) * width_, kMaxAlternatives);
  }

  void request_next(const Scheduler::Output& output, int32_t row, StepSamples& step) override {
    // The ranking below is of edited scores, but the alternatives that users see are the model's own.
    if (const int32_t count = alternative_count(decoding().logprobs.value_or(0)); count > 0) {
      add_sample_request({.kind = SampleKind::Score, .row = row, .alternatives = count},
                         {output.request_id, output.index, SampleOwner::Purpose::Alternatives}, nullptr,
                         step);
    }
    add_sample_request({.kind = SampleKind::Rank, .row = row, .alternatives = alternative_count(considered_)},
                       {output.request_id, output.index}, &beams_[output.index].hypothesis, step);
    step.next_may_run_ahead = false;
  }

  void answer_next(const SampleOwner& owner, const Candidate& result,
                   std::span<const Candidate> alternatives) override {
    Beam& beam = beams_[owner.index];
    const bool ranked = owner.purpose == SampleOwner::Purpose::NextToken;
    if (result.token == kAllBanned) alternatives = {};
    (ranked ? beam.ranked_tokens : beam.alternatives).assign(alternatives.begin(), alternatives.end());
    if (ranked && ++answered_ == beams_.size()) advance();
  }

  double score_of(double sum, const Hypothesis& hypothesis) const {
    return sum / std::pow(hypothesis.length(), decoding().length_penalty);
  }

  std::vector<Extension> best_extensions() const {
    std::vector<Extension> extensions;
    for (size_t parent = 0; parent < beams_.size(); ++parent) {
      for (const Candidate& next : beams_[parent].ranked_tokens) {
        if (next.score > -INFINITY) extensions.push_back({parent, next, beams_[parent].sum + next.score});
      }
    }
    std::ranges::stable_sort(extensions, std::greater(), &Extension::sum);
    return extensions;
  }

  void keep_finished(double sum, Hypothesis hypothesis) {
    const double score = score_of(sum, hypothesis);
    const auto place = std::ranges::upper_bound(finished_, score, std::greater(), &Finished::score);
    finished_.insert(place, {score, std::move(hypothesis)});
    if (finished_.size() > width_) finished_.pop_back();
  }

  void advance() {
    std::vector<Beam> next;
    std::vector<Extension> taken;
    const std::vector<Extension> extensions = best_extensions();
    for (size_t rank = 0; rank < std::min(extensions.size(), considered_) && next.size() < width_; ++rank) {
      const Extension& extension = extensions[rank];
      Hypothesis hypothesis = beams_[extension.parent].hypothesis;
      hypothesis.append(extension.token, beams_[extension.parent].alternatives);
      if (!hypothesis.finished()) {
        next.push_back({std::move(hypothesis), extension.sum});
        taken.push_back(extension);
      } else if (rank < width_) {
        keep_finished(extension.sum, std::move(hypothesis));
      }
    }
    const bool hopeless = finished_.size() == width_ && !next.empty() &&
                          score_of(next[0].sum, next[0].hypothesis) <= finished_.back().score;
    if (hopeless) {
      next.clear();
    } else {
      hand_down_sequences(taken, next);
    }
    beams_ = std::move(next);
    answered_ = 0;
  }

  // Gives each new beam a sequence: the last one made from an old beam takes over that beam's, and the others
  // fork it. Old beams that nothing continues end first, so that the forks find free batch slots.
  void hand_down_sequences(const std::vector<Extension>& taken, std::vector<Beam>& next) {
    std::vector<int> children(beams_.size());
    for (const Extension& extension : taken) ++children[extension.parent];
    for (size_t parent = 0; parent < beams_.size(); ++parent) {
      if (children[parent] == 0) beams_[parent].sequence.reset();
    }
    for (size_t index = 0; index < next.size(); ++index) {
      Scheduler::Handle& inherited = beams_[taken[index].parent].sequence;
      Scheduler::Handle& sequence = next[index].sequence;
      sequence =
          --children[taken[index].parent] == 0 ? std::move(inherited) : setting_.scheduler.fork(*inherited);
      sequence->index = static_cast<int32_t>(index);
      sequence->tokens.push_back(taken[index].token.token);
    }
  }

  std::vector<Completion> take_completions() override {
    std::vector<Completion> completions;
    for (const Finished& finished : finished_) {
      if (std::ssize(completions) < decoding().n) completions.push_back(finished.hypothesis.completion());
    }
    return completions;
  }

  size_t width_;
  size_t considered_;
  std::vector<Beam> beams_;         // Best first.
  std::vector<Finished> finished_;  // Best first.
  size_t answered_ = 0;
};

}  // namespace

std::unique_ptr<Generation> start_beam_search(const Generation::Setting& setting, Request request) {
  return std::make_unique<BeamSearch>(setting, std::move(request));
}

}  // namespace lockstep
