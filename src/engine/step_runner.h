#pragma once

#include "backend/sampling.h"
#include "engine/scheduling/forward_order.h"

namespace lockstep {

// What the engine needs of whatever runs its steps. A step is one forward() and then one sample(), and the
// calls take effect in the order made.
class StepRunner {
 public:
  virtual ~StepRunner() = default;

  // Whether forward() returns at once, and its batch may hold a sampled_token() of the step before.
  virtual bool runs_ahead() const = 0;
  // How many calls of sample() may await collect(): one for each pipeline stage.
  virtual int depth() const = 0;

  virtual void forward(const ForwardOrder& order) = 0;
  virtual void sample(const SampleBatch& batch) = 0;  // From the latest forward()'s logits. May be empty.
  virtual void collect(SampleResults& results) = 0;   // Those of the oldest sample() that awaits it.
  virtual void keep_alive() = 0;                      // Tells the other ranks that their wait is no stall.
};

}  // namespace lockstep
