#include "engine/gpu_check/trial_steps.h"

#include <fmt/core.h>

#include <algorithm>

#include "engine/gpu_check/operands.h"

namespace lockstep {
namespace {

// Enough for a decode step to go to cuBLASLt, and a size that is not padded.
constexpr int kManySequences = 24;
constexpr int kDecodedTokens = 12;  // By the first sequence, which must keep room for them.

// How many more tokens each sequence is to have.
using Lengths = std::vector<int64_t>;

class Planner {
 public:
  Planner(const StepLimits& limits, bool has_pages, Range tokens, int64_t short_length)
      : limits_(limits), has_pages_(has_pages), tokens_(tokens), short_length_(short_length) {}

  // Adds as many steps as the limits make it take.
  void add(Lengths wanted, bool replayable = false) {
    wanted.resize(std::min(std::ssize(wanted), limits_.runs));
    sequences_.resize(std::max(sequences_.size(), wanted.size()));
    while (true) {
      Batch batch;
      for (int32_t slot = 0; slot < std::ssize(wanted); ++slot) {
        const int64_t length = std::min({wanted[slot], limits_.rows - std::ssize(batch.tokens),
                                         limits_.positions - sequences_[slot].length});
        if (length > 0) add_run(batch, slot, static_cast<int32_t>(length));
        wanted[slot] -= length;
      }
      if (batch.runs.empty()) return;
      planned_.steps.push_back({std::move(batch), replayable});
    }
  }

  TrialSteps finish() {
    planned_.blocks[CacheKind::Slots] = static_cast<int32_t>(sequences_.size());
    planned_.blocks[CacheKind::Window] = planned_.blocks[CacheKind::Pages];
    return std::move(planned_);
  }

 private:
  struct Sequence {
    int32_t length = 0;
    std::vector<int32_t> pages;
  };

  void add_run(Batch& batch, int32_t slot, int32_t length) {
    Sequence& sequence = sequences_[slot];
    const auto first_page = static_cast<int32_t>(batch.pages.size());  // One list serves both groups.
    const bool is_long = short_length_ > 0 && sequence.length + length > short_length_;
    batch.runs.push_back({static_cast<int32_t>(batch.tokens.size()), length, sequence.length, slot,
                          first_page, first_page, is_long ? 1 : 0});
    for (int32_t i = 0; i < length; ++i)
      batch.tokens.push_back(static_cast<int32_t>(tokens_.begin + random_.below(tokens_.size())));
    batch.output_rows.push_back(static_cast<int32_t>(batch.tokens.size()) - 1);
    sequence.length += length;
    while (has_pages_ && std::ssize(sequence.pages) * kPageTokens < sequence.length)
      sequence.pages.push_back(planned_.blocks[CacheKind::Pages]++);
    batch.pages.insert(batch.pages.end(), sequence.pages.begin(), sequence.pages.end());
  }

  StepLimits limits_;
  bool has_pages_;
  Range tokens_;
  int64_t short_length_;
  RandomValues random_{0};
  std::vector<Sequence> sequences_;
  TrialSteps planned_;
};

}  // namespace

std::string TrialStep::description() const {
  return fmt::format("a {}step of {} row(s) in {} sequence(s)", replayable ? "replayable " : "",
                     batch.tokens.size(), batch.runs.size());
}

TrialSteps make_trial_steps(const StepLimits& limits, bool has_pages, Range tokens, int few,
                            int64_t short_length) {
  const int64_t prompt = std::clamp<int64_t>((limits.positions - kDecodedTokens) / 2, 1, 70);
  Planner planner(limits, has_pages, tokens, short_length);
  Lengths prompts(few, std::min<int64_t>(prompt, 5));
  prompts[0] = prompt;
  planner.add(prompts);
  planner.add(Lengths(few, 1));
  Lengths mixed(few, 1);
  mixed[0] = prompt;
  planner.add(mixed);
  planner.add({1});
  planner.add(Lengths(kManySequences, 1));
  // A GPU runs a size plainly once, then records it and replays the recording.
  for (int turn = 0; turn < 3; ++turn) planner.add(Lengths(few, 1), true);
  for (int turn = 0; turn < 3; ++turn) planner.add(Lengths(kManySequences, 1), true);
  planner.add(Lengths(few, 3));  // As with guessed tokens.
  return planner.finish();
}

std::vector<TrialStep> make_prompt_steps(const StepLimits& limits, Range tokens) {
  Planner planner(limits, false, tokens, 0);
  planner.add(Lengths(kManySequences, 2));
  planner.add({kTrialPositions - 2});
  return planner.finish().steps;
}

}  // namespace lockstep
