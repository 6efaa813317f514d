#pragma once

#include <functional>

#include "engine/decoding/guesser.h"
#include "engine/scheduling/sequence.h"
#include "engine/speculation/step_costs.h"

namespace lockstep {

// Chooses the guesses that a step runs.
class Speculator {
 public:
  using Ask = std::function<std::vector<Guess>(const Sequence&, const GuessLimits&)>;

  // With `costs` it chooses what gives the most tokens in a given time, and without them all that are at all
  // likely.
  explicit Speculator(const std::optional<StepCosts>& costs) : costs_(costs) {}

  // Sets Sequence::guesses for some of `decoding`, whose runs are in a step of `rows` rows. Returns whether
  // it did. Where no guess could pay, as in a full batch, it asks for none.
  bool choose(std::span<Sequence* const> decoding, int64_t rows, const Ask& ask);

 private:
  struct Offer {
    Sequence* sequence = nullptr;
    Guess guess;
    double cost = 0;  // Beside that of its row.
  };

  void gather(std::span<Sequence* const> decoding, const GuessLimits& limits, const Ask& ask);
  void keep_what_pays(const StepCosts& costs, int64_t sequences, int64_t rows, double plain_time);

  std::optional<StepCosts> costs_;
  std::vector<Offer> offers_;  // A sequence's are in order.
};

}  // namespace lockstep
