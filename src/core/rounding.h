#pragma once

#include <array>

#include "core/quantize.h"

// How --quantize chooses levels, scales and zero points.
namespace lockstep {

inline constexpr QuantFormat kOwnInt8{.element = Quantization::Int8};
inline constexpr QuantFormat kOwnInt4{.element = Quantization::Int4, .zero_points = true};

struct RoundedChunk {
  std::array<int8_t, kChunkCols> levels;
  float scale = 0;  // An fp16 value. It is not finite if a weight is not, or is too large.
  float zero = 0;
};

using Chunk = std::array<float, kChunkCols>;

RoundedChunk round_to_int8(const Chunk& weights);
// Seeks the least sum of squared errors, each times its column's importance. Those are not all 0, and none is
// negative.
RoundedChunk round_to_int4(const Chunk& weights, const Chunk& importance);

}  // namespace lockstep
