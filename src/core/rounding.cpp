#include "core/rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

// The loops over a chunk are free of branches and calls, so that they vectorise.
namespace lockstep {
namespace {

using Four = float __attribute__((vector_size(16)));

constexpr float kRounder = 0x1.8p23F;    // Adding it leaves the nearest whole number in the sum's low bits.
constexpr float kLeastScale = 0x1p-24F;  // fp16's.

float as_half(float value) { return half_to_float(float_to_half(value)); }

float largest_magnitude(const Chunk& weights) {
  int32_t size = 0;  // Compared as integers, so that a NaN wins.
  for (const float weight : weights) size = std::max(size, std::bit_cast<int32_t>(weight) & INT32_MAX);
  return std::bit_cast<float>(size);
}

void set_levels(const Chunk& weights, int32_t lowest, int32_t highest, RoundedChunk& chunk) {
  const float inverse = chunk.scale == 0 ? 0 : 1 / chunk.scale;
  const float zero = chunk.zero;
  for (int64_t j = 0; j < kChunkCols; ++j) {
    const auto level = static_cast<int32_t>(std::bit_cast<uint32_t>(weights[j] * inverse + zero + kRounder) -
                                            std::bit_cast<uint32_t>(kRounder));
    chunk.levels[j] = static_cast<int8_t>(std::clamp(level, lowest, highest));
  }
}

Four lower(Four a, Four b) { return a < b ? a : b; }
Four higher(Four a, Four b) { return a > b ? a : b; }
float sum_of(Four v) { return (v[0] + v[1]) + (v[2] + v[3]); }

Four four_from(const Chunk& values, int64_t first) {
  Four four;
  std::memcpy(&four, &values[first], sizeof four);
  return four;
}

Four nearest_int4(Four level) { return lower(higher(level, Four{} - 8), Four{} + 7) + kRounder - kRounder; }

// weight = (level - zero) * scale
struct Line {
  float scale;
  float zero;
};

// Tries 16 ranges for the levels. Each end lies a little inside or outside the weights' own, which shifts
// every level against the weights. The levels that a range gives are fitted by weighted least squares, and
// the fit with the least error wins. `shares` add up to 1.
Line best_line(const Chunk& weights, const Chunk& shares) {
  constexpr Four kInsets = {-0.3F, 0.1F, 0.5F, 0.9F};  // In steps.
  Four lows{};  // The range includes 0, since a zero point lies among the levels.
  Four highs{};
  Four means{};
  for (int64_t j = 0; j < kChunkCols; j += 4) {
    lows = lower(lows, four_from(weights, j));
    highs = higher(highs, four_from(weights, j));
    means += four_from(shares, j) * four_from(weights, j);
  }
  const float low = std::min({lows[0], lows[1], lows[2], lows[3]});
  const float high = std::max({highs[0], highs[1], highs[2], highs[3]});
  const float step = std::max((high - low) / 15, kLeastScale);
  const float mean = sum_of(means);
  Line best{step, -8 - low / step};
  if (step == kLeastScale) return best;
  Chunk deviations;
  for (int64_t j = 0; j < kChunkCols; ++j) deviations[j] = shares[j] * (weights[j] - mean);

  float most_explained = 0;  // Of the weights' variance; the rest is the error.
  for (int inset = 0; inset < 4; ++inset) {
    const float bottom = low + step * kInsets[inset];
    const Four inverse = 15 / (high - step * kInsets - bottom);
    const Four offset = -8 - bottom * inverse;
    Four level_mean{};
    Four level_squares{};
    Four covariance{};
    for (int64_t j = 0; j < kChunkCols; ++j) {
      const Four level = nearest_int4(weights[j] * inverse + offset);
      const Four share = level * shares[j];
      level_mean += share;
      level_squares += share * level;
      covariance += level * deviations[j];
    }
    const Four variance = level_squares - level_mean * level_mean;
    const Four scale = covariance / variance;
    const Four zero = level_mean - mean / scale;
    for (int i = 0; i < 4; ++i) {
      // With all that matters on one level, the slope would be noise.
      const bool usable = variance[i] > 1e-3F && scale[i] > kLeastScale && zero[i] > -8.5F && zero[i] < 8;
      if (!usable || scale[i] * covariance[i] <= most_explained) continue;
      most_explained = scale[i] * covariance[i];
      best = {scale[i], zero[i]};
    }
  }
  return best;
}

// The best scale for the line's levels, once its zero point has moved to `zero`.
float refit_scale(const Chunk& weights, const Chunk& shares, const Line& line, float zero) {
  const float inverse = 1 / line.scale;
  Four products{};
  Four squares{};
  for (int64_t j = 0; j < kChunkCols; j += 4) {
    const Four level = nearest_int4(four_from(weights, j) * inverse + line.zero) - zero;
    products += four_from(shares, j) * level * four_from(weights, j);
    squares += four_from(shares, j) * level * level;
  }
  // Where the weights that matter are all near 0, the fit says nothing of the others.
  const float scale = sum_of(products) / sum_of(squares);
  return scale > line.scale * 0.75F && scale < line.scale * 1.25F ? scale : line.scale;
}

}  // namespace

RoundedChunk round_to_int8(const Chunk& weights) {
  RoundedChunk chunk;
  chunk.scale = as_half(largest_magnitude(weights) / 127);
  set_levels(weights, -127, 127, chunk);
  return chunk;
}

RoundedChunk round_to_int4(const Chunk& weights, const Chunk& importance) {
  RoundedChunk chunk;
  chunk.scale = largest_magnitude(weights);
  if (!std::isfinite(chunk.scale)) return chunk;
  Four totals{};
  for (int64_t j = 0; j < kChunkCols; j += 4) totals += four_from(importance, j);
  const float inverse_total = 1 / sum_of(totals);
  Chunk shares;
  for (int64_t j = 0; j < kChunkCols; ++j) shares[j] = importance[j] * inverse_total;

  const Line line = best_line(weights, shares);
  const float units = std::clamp(line.zero / kOwnInt4.zero_unit(), -128.0F, 127.0F);
  chunk.zero = (units + kRounder - kRounder) * kOwnInt4.zero_unit();
  chunk.scale = as_half(refit_scale(weights, shares, line, chunk.zero));
  set_levels(weights, -8, 7, chunk);
  return chunk;
}

}  // namespace lockstep
