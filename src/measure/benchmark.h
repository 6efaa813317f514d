#pragma once

#include "engine/runtime/session.h"
#include "measure/op_profiler.h"

namespace lockstep {

struct BenchmarkShape {
  int64_t batch = 1;
  int64_t prompt_length = 128;
  int64_t output_length = 32;
  int64_t requests = 0;  // In the whole job; 0 for one batch.
  int64_t repeats = 3;
  int64_t first_prompt_length = 0;  // If above 0, the first prompt of each pass has this length instead.

  int64_t prompt_length_of(int64_t request) const {
    return request == 0 && first_prompt_length > 0 ? first_prompt_length : prompt_length;
  }
};

struct PhaseReport {
  double tokens_per_s = 0;
  // From a separate pass that waits after each op, on the first rank; per token of the phase.
  std::vector<OpCost> ops;

  // The ops' roofline time divided by the phase's measured time: 1 means running at the hardware's limits.
  double share_of_floor(const Ceilings& ceilings) const;
  double bytes_per_s() const;
  double share_of_matmul_rate(const Ceilings& ceilings) const;
};

// Rates are medians over the repeats.
struct BenchmarkReport {
  Ceilings ceilings;  // Of the first rank, while all ranks measure theirs.
  PhaseReport prefill;
  PhaseReport decode;
  double output_tokens_per_s = 0;
};

// Collective. Runs random prompts through the engine, greedily and to their full length. The report is rank
// 0's.
BenchmarkReport run_benchmark(World& world, Session& session, const BenchmarkShape& shape);

}  // namespace lockstep
