#pragma once

#include <array>

#include "backend/cuda/context.h"
#include "backend/cuda/kernels/attention.h"

namespace lockstep::cuda {

// A batch that is on the device, with what the host must know of it to pick kernels.
struct DeviceStep {
  Step step;
  bool has_single_tokens = false;    // Whether some run has exactly one token.
  int64_t long_runs = 0;             // How many have more.
  const QueryTile* tiles = nullptr;  // Of those.
  int64_t tile_count = 0;

  bool has_long_runs() const { return long_runs > 0; }
};

// The rows of the recorded step that serves a decode step of `rows`.
int64_t graph_rows(int64_t rows, const StepLimits& limits);

// Sends each batch to the device in one copy. Pinned buffers take turns, so that the host can fill the next
// while earlier steps run.
class StepFeed {
 public:
  static int64_t device_bytes(const StepLimits& limits);

  StepFeed(Context& context, const StepLimits& limits);

  // Adds `padding` rows, runs and outputs. Where the arrays lie depends only on the counts, as a graph needs.
  DeviceStep send(const Batch& batch, int64_t padding);

 private:
  struct Slot {
    Buffer pinned;
    Event copied;
  };

  Context& context_;
  StepLimits limits_;
  Buffer device_;
  std::array<Slot, 4> slots_;
  size_t next_ = 0;
};

}  // namespace lockstep::cuda
