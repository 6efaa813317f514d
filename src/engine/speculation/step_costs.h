#pragma once

#include <cstdint>

namespace lockstep {

// An estimate of how long steps take. It comes from sizes and never from a clock, so a job guesses alike in
// every run. All times are given as the bytes that the device could read meanwhile.
struct StepCosts {
  double dense_weights = 0;   // Read in every step.
  double expert_weights = 0;  // Of all experts; a step reads those that its rows choose.
  double chosen_share = 0;    // Of the experts, by one row.
  double row = 0;             // One row's arithmetic.
  double cached_token = 0;    // Reading one token's keys and values.
  double state = 0;           // Reading one sequence's recurrent state; 0 without any.
  double interruption = 0;    // What a step loses by being neither replayed nor run ahead of.

  double of_rows(int64_t rows) const;
  // What a run adds to that, for reading its cache.
  double of_run(int64_t context) const;
  // What its guess number `index`, from 0, is expected to add beside its row. `run` counts the tokens before
  // its guesses, and `first_wrong` is the chance that this is the first wrong one.
  double of_guess(int64_t context, int32_t run, int32_t index, double first_wrong) const;
};

}  // namespace lockstep
