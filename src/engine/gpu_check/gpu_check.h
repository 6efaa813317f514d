#pragma once

#include "engine/gpu_check/record.h"
#include "engine/run_options.h"
#include "parallel/layout.h"

// Checks a GPU against the CPU before it is trusted with a job. docs/gpu-check.md says what is run.
namespace lockstep {

struct GpuCheckRequest {
  const ModelSource& source;
  const ModelLayout& layout;  // This rank's.
  const RunOptions& options;
  bool afresh = false;  // Whatever an earlier check found.
};

// Collective. Checks every kernel variant that this model will use, unless that was done before under the
// same conditions. Those that fail are left out of `gpu`, with a warning; if nothing can stand in, it throws.
// `gpu` has its tuning profile, and is not yet joined.
CheckRecord check_gpu(World& world, RankLayout& ranks, Backend& gpu, const GpuCheckRequest& request);

}  // namespace lockstep
