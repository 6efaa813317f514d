#pragma once

#include <string>

#include "backend/step.h"
#include "core/units.h"
#include "models/caches.h"

namespace lockstep {

// No trial needs longer sequences, so the check plans for no more.
inline constexpr int64_t kTrialPositions = 160;

struct TrialStep {
  Batch batch;
  bool replayable = false;

  // Such as "a replayable step of 3 row(s) in 3 sequence(s)".
  std::string description() const;
};

// A short job with each kind of step, as far as `limits` allow: prompts that cross page and tile edges,
// decoding at two batch sizes, both in one step, replayable steps, and after those short runs as of guesses.
// Every row's logits are wanted if the step decodes, and otherwise each run's last.
struct TrialSteps {
  std::vector<TrialStep> steps;
  PerCache<int32_t> blocks;  // How many the steps use.
};

// The smaller batch has `few` sequences. Tokens are drawn from `tokens`. Runs that end past a `short_length`
// above 0 are long.
TrialSteps make_trial_steps(const StepLimits& limits, bool has_pages, Range tokens, int few,
                            int64_t short_length = 0);

// Two steps that such a job lacks: many prompts at once, and one of the greatest length. They use its slots
// and no pages.
std::vector<TrialStep> make_prompt_steps(const StepLimits& limits, Range tokens);

}  // namespace lockstep
