#pragma once

#include "backend/args/sequence.h"
#include "backend/cuda/kernels/queue.h"

// The gated delta rule. A head's state is laid out [value dimension, key dimension].
namespace lockstep::cuda {

// Token by token, for every run or only for those of one token.
void scan_deltas(const Queue& queue, const Step& step, const DeltaScanArgs& args, bool only_single_tokens);

// In chunks on tensor cores, for the runs of several tokens, of which the step has `long_runs`.
bool can_chunk(const Queue& queue, const DeltaScanArgs& args);
void scan_delta_chunks(const Queue& queue, const Step& step, const DeltaScanArgs& args, int64_t long_runs);

}  // namespace lockstep::cuda
