#pragma once

#include <functional>

#include "engine/decoding/guesser.h"
#include "engine/scheduling/scheduler.h"
#include "engine/speculation/step_costs.h"

namespace lockstep {

// Chooses the guesses that each step runs.
class Speculator {
 public:
  using Ask = std::function<std::vector<Guess>(const Sequence&, const GuessLimits&)>;

  // With `costs` it chooses what gives the most tokens in a given time, and without them all that are at all
  // likely.
  explicit Speculator(const std::optional<StepCosts>& costs) : costs_(costs) {}

  // Lengthens the step that the scheduler has just planned, and returns by how many guesses. Where none could
  // pay, as in a full batch, it asks for none.
  int64_t add_guesses(Scheduler& scheduler, ForwardOrder& order, const Ask& ask);

 private:
  std::optional<StepCosts> costs_;
  int64_t steps_to_rest_ = 0;
};

}  // namespace lockstep
