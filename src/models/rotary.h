#pragma once

#include <vector>

#include "backend/ops.h"
#include "checkpoint/json_object.h"

namespace lockstep {

struct Rotary {
  RotaryPairs pairs = RotaryPairs::Adjacent;
  std::vector<double> frequencies;  // Radians per position, for each pair of dimensions that rotates.
  double context_factor = 1;        // By how much scaling lengthens the context that the config states.

  static Rotary plain(RotaryPairs pairs, int64_t dims, double base);
  // From rope_parameters or the older rope_scaling. `base` applies unless they name one.
  static Rotary scaled(const JsonObject& config, int64_t dims, double base);

  int64_t dims() const { return 2 * std::ssize(frequencies); }
  std::vector<float> table(int64_t positions) const;  // As AttentionArgs::rotary_table.
};

// rope_scaling, unless that is absent or empty; then rope_parameters.
JsonObject rotary_parameters(const JsonObject& config);

}  // namespace lockstep
