#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "core/dtype.h"
#include "core/rounding.h"

namespace lockstep {
namespace {

// IEEE 754's definition, for a positive number with `fraction_bits` after an exponent biased by `bias`.
double value_of(int bits, int fraction_bits, int bias) {
  const int exponent = bits >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  if (exponent == 0) return std::ldexp(fraction, 1 - bias - fraction_bits);
  return std::ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
}

void check_every_value(float (*widen)(uint16_t), uint16_t (*narrow)(float), int fraction_bits, int bias,
                       int infinity) {
  for (int bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(value_of(bits, fraction_bits, bias));
    ASSERT_EQ(widen(bits), value);
    ASSERT_EQ(narrow(value), bits);
    ASSERT_EQ(narrow(-value), bits | 0x8000);
    const auto halfway = static_cast<float>((value + value_of(bits + 1, fraction_bits, bias)) / 2);
    ASSERT_EQ(narrow(halfway), bits + bits % 2);
    ASSERT_EQ(narrow(std::nextafter(halfway, 0.0F)), bits);
    ASSERT_EQ(narrow(std::nextafter(halfway, INFINITY)), bits + 1);
  }
  EXPECT_EQ(widen(infinity), INFINITY);
  EXPECT_EQ(narrow(INFINITY), infinity);
  EXPECT_TRUE(std::isnan(widen(narrow(NAN))));
}

TEST(DType, HalvesRoundToNearestEven) { check_every_value(half_to_float, float_to_half, 10, 15, 0x7c00); }

TEST(DType, BfloatsRoundToNearestEven) {
  check_every_value(bfloat_to_float, float_to_bfloat, 7, 127, 0x7f80);
}

TEST(Fp8, HasTheValuesOfE4M3) {
  for (int bits = 0; bits < 0x7f; ++bits) {
    EXPECT_EQ(fp8_to_float(bits), value_of(bits, 3, 7));
    EXPECT_EQ(fp8_to_float(bits | 0x80), -value_of(bits, 3, 7));
  }
  EXPECT_TRUE(std::isnan(fp8_to_float(0x7f)) && std::isnan(fp8_to_float(0xff)));
}

double error_of(const RoundedChunk& chunk, const Chunk& weights, int64_t col) {
  return (chunk.levels[col] - double{chunk.zero}) * chunk.scale - weights[col];
}

Chunk filled(float value) {
  Chunk chunk;
  chunk.fill(value);
  return chunk;
}

// Whatever the weights' size and offset, and however lopsided their importance.
TEST(Rounding, KeepsEachWeightNearAndEachZeroPointInRange) {
  std::mt19937 random(1);
  std::uniform_real_distribution<float> unit(-1, 1);
  for (int trial = 0; trial < 20000; ++trial) {
    const float size = std::ldexp(1.0F, trial % 20 - 8);
    const float offset = trial % 3 == 0 ? 3 * unit(random) : 0;
    const float spread = trial % 7 == 0 ? 0 : 1;
    Chunk weights;
    Chunk importance;
    for (float& weight : weights) weight = size * (offset + spread * unit(random));
    for (float& value : importance) value = std::pow(1000.0F, trial % 2 == 0 ? unit(random) : 0);
    const auto [low, high] = std::ranges::minmax(weights);
    const double range = std::max(high, 0.0F) - std::min(low, 0.0F);
    const RoundedChunk int8 = round_to_int8(weights);
    const RoundedChunk int4 = round_to_int4(weights, importance);
    ASSERT_EQ(static_cast<int8_t>(int4.zero * 16), int4.zero * 16);
    for (int64_t col = 0; col < kChunkCols; ++col) {
      ASSERT_LE(std::abs(error_of(int8, weights, col)), range / 127 + 0x1p-17) << trial;
      ASSERT_LE(std::abs(error_of(int4, weights, col)), trial % 2 == 0 ? range / 2 : range / 10) << trial;
    }
  }
}

TEST(Rounding, Int4BeatsEvenStepsAndFavoursImportantColumns) {
  std::mt19937 random(2);
  std::normal_distribution<float> normal;
  Chunk importance = filled(1);
  importance[3] = 100;
  double by_even_steps = 0;
  double searched = 0;
  double in_column = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    Chunk weights;
    for (float& weight : weights) weight = normal(random);
    const auto [low, high] = std::ranges::minmax(weights);
    const double step = (high - low) / 15;
    const RoundedChunk plain = round_to_int4(weights, filled(1));
    for (int64_t col = 0; col < kChunkCols; ++col) {
      by_even_steps += std::pow(std::remainder(weights[col] - low, step), 2);
      searched += std::pow(error_of(plain, weights, col), 2);
    }
    in_column += std::pow(error_of(round_to_int4(weights, importance), weights, 3), 2);
  }
  EXPECT_LT(searched, 0.9 * by_even_steps);
  EXPECT_LT(in_column, searched / kChunkCols / 10);
}

TEST(Rounding, ShowsAWeightThatIsNotFiniteOrTooLargeInTheScale) {
  for (const float bad : {NAN, INFINITY, -3e38F, 1e8F}) {
    Chunk weights = filled(1);
    weights[17] = bad;
    EXPECT_FALSE(std::isfinite(round_to_int8(weights).scale)) << bad;
    EXPECT_FALSE(std::isfinite(round_to_int4(weights, filled(1)).scale)) << bad;
  }
}

}  // namespace
}  // namespace lockstep
