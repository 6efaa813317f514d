#pragma once

#include "backend/cuda/kernels/weights.h"

// A convolution window is laid out [tap, channel], oldest first, and a scan's state [channel, state index].
namespace lockstep::cuda {

void convolve(const Queue& queue, const Step& step, const ConvArgs& args);

// Mamba-1 for runs of any length. args.out holds dt_weight * dt_low on entry.
void scan_channels(const Queue& queue, const Step& step, const SelectiveScanArgs& args);
// Mamba-1 where no run has more than one token, with the product by dt_weight fused.
void update_channels(const Queue& queue, const Step& step, const SelectiveScanArgs& args,
                     const Weights& dt_weight);

// Mamba-2 token by token, for every run or only for those of one token.
void scan_heads(const Queue& queue, const Step& step, const SsdScanArgs& args, bool only_single_tokens);
// Mamba-2 in chunks on tensor cores, for the runs of several tokens.
bool can_chunk(const Queue& queue, const SsdScanArgs& args);
void scan_head_chunks(const Queue& queue, const Step& step, const SsdScanArgs& args);

}  // namespace lockstep::cuda
