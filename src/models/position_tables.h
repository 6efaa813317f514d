#pragma once

#include <variant>
#include <vector>

#include "backend/ops.h"

// How attention learns of positions: by rotating queries and keys, or by a bias on the scores (ALiBi). Either
// reaches the op as a table that is computed on loading.

namespace lockstep {

// As AttentionArgs::rotary_table.
struct RotaryWaves {
  std::vector<double> frequencies;  // Radians per position, for each pair of dimensions that rotates.
  double magnitude = 1;             // Of the cosines and sines.

  static RotaryWaves of_base(int64_t dims, double base);
  bool operator==(const RotaryWaves&) const = default;
};

struct Rotary {
  RotaryPairs pairs = RotaryPairs::Adjacent;
  RotaryWaves waves;
  // If above 0, a sequence of more tokens than this rotates by `long_waves`, from its first token on.
  int64_t short_length = 0;
  RotaryWaves long_waves;

  static Rotary plain(RotaryPairs pairs, int64_t dims, double base) {
    return {pairs, RotaryWaves::of_base(dims, base)};
  }
  int64_t dims() const { return 2 * std::ssize(waves.frequencies); }
};

// As AttentionArgs::key_bias: slope * position * factor, for each head.
struct Alibi {
  std::vector<float> slopes;
  float factor = 1;
  bool in_bf16 = false;  // The slope, the position and their product are each rounded to that.

  // The slopes of Press et al. (2022), for any number of heads.
  static Alibi for_heads(int64_t heads);
  Alibi of_heads(Range heads) const;
  bool operator==(const Alibi&) const = default;
};

using PositionFormula = std::variant<RotaryWaves, Alibi>;

int64_t floats_per_position(const PositionFormula& formula);
std::vector<float> tabulate(const PositionFormula& formula, int64_t positions);

}  // namespace lockstep
