#include "engine/speculation/step_costs.h"

#include <cmath>

namespace lockstep {
namespace {

// Of a row's arithmetic, the share that never hides behind the reading of weights: norms, sampling and such.
constexpr double kExposedShare = 0.2;
// A further row shares its run's reading of the cache, but not the arithmetic.
constexpr double kAttentionOfARow = 0.5;

}  // namespace

// Reading and arithmetic overlap, and do so least well where they take equally long.
double StepCosts::of_rows(int64_t rows) const {
  const auto count = static_cast<double>(rows);
  const double reading = dense_weights + expert_weights * (1 - std::pow(1 - chosen_share, count));
  return std::hypot(reading, (1 - kExposedShare) * count * row) + kExposedShare * count * row;
}

double StepCosts::of_run(int64_t context) const {
  return static_cast<double>(context) * cached_token + 2 * state;
}

double StepCosts::of_guess(int64_t context, int32_t run, int32_t index, double first_wrong) const {
  const double attention = kAttentionOfARow * static_cast<double>(context) * cached_token;
  if (state == 0) return attention;
  // Recurrent state is copied first, and after a wrong guess the tokens before it run again.
  return attention + (index == 0 ? 2 * state : 0) + first_wrong * ((run + index) * row + interruption);
}

}  // namespace lockstep
