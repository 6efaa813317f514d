#pragma once

#include <functional>

#include "engine/run_options.h"
#include "job/progress.h"
#include "parallel/world.h"

namespace lockstep {

struct PerplexityOptions {
  std::string input;
  int64_t window = 0;  // The tokens that the model reads at once; 0 for its length.
  int64_t stride = 0;  // How many new tokens each window after the first scores; 0 for all of them.
  bool add_special_tokens = true;
  ProgressStyle progress = ProgressStyle::Auto;
};

// Collective. On rank 0 it prints one line of JSON for each document and then one for all, and returns how
// many documents failed. The windows are those of lm-evaluation-harness's rolling log-likelihood.
int64_t run_perplexity(World& world, const RunOptions& run, const PerplexityOptions& options,
                       const std::function<void(std::string_view)>& print);

}  // namespace lockstep
