#include "models/position_tables.h"

#include <bit>
#include <cmath>

namespace lockstep {
namespace {

void append_table(const RotaryWaves& waves, int64_t positions, std::vector<float>& table) {
  for (int64_t position = 0; position < positions; ++position) {
    for (const double frequency : waves.frequencies) {
      const double angle = static_cast<double>(position) * frequency;
      table.push_back(static_cast<float>(waves.magnitude * std::cos(angle)));
      table.push_back(static_cast<float>(waves.magnitude * std::sin(angle)));
    }
  }
}

void append_table(const Alibi& alibi, int64_t positions, std::vector<float>& table) {
  const auto rounded = [&](float value) {
    return alibi.in_bf16 ? bfloat_to_float(float_to_bfloat(value)) : value;
  };
  for (const float slope : alibi.slopes) {
    for (int64_t position = 0; position < positions; ++position)
      table.push_back(rounded(rounded(slope) * rounded(static_cast<float>(position))) * alibi.factor);
  }
}

}  // namespace

RotaryWaves RotaryWaves::of_base(int64_t dims, double base) {
  RotaryWaves waves;
  for (int64_t dim = 0; dim < dims; dim += 2)
    waves.frequencies.push_back(std::pow(base, -static_cast<double>(dim) / static_cast<double>(dims)));
  return waves;
}

// A power of two of the heads get slopes that fall evenly, on a log scale, to 2^-8. The rest lie halfway
// between those.
Alibi Alibi::for_heads(int64_t heads) {
  const auto regular = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(heads)));
  Alibi alibi;
  for (int64_t head = 0; head < heads; ++head) {
    const int64_t half_steps = head < regular ? 2 * (head + 1) : 2 * (head - regular) + 1;
    alibi.slopes.push_back(
        static_cast<float>(std::exp2(-4.0 * static_cast<double>(half_steps) / static_cast<double>(regular))));
  }
  return alibi;
}

Alibi Alibi::of_heads(Range heads) const {
  if (slopes.empty()) return {};
  return {{slopes.begin() + heads.begin, slopes.begin() + heads.end}, factor, in_bf16};
}

int64_t floats_per_position(const PositionFormula& formula) {
  if (const auto* waves = std::get_if<RotaryWaves>(&formula)) return 2 * std::ssize(waves->frequencies);
  return std::ssize(std::get<Alibi>(formula).slopes);
}

std::vector<float> tabulate(const PositionFormula& formula, int64_t positions) {
  std::vector<float> table;
  table.reserve(positions * floats_per_position(formula));
  std::visit([&](const auto& kind) { append_table(kind, positions, table); }, formula);
  return table;
}

}  // namespace lockstep
