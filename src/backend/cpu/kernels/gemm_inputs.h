#pragma once

#include "backend/cpu/kernels/math.h"

// Stages a GEMM's inputs in the form and order in which its tiles read them.
namespace lockstep::cpu::LOCKSTEP_PATH {

LOCKSTEP_INLINE void quantize_inputs(const float* from, int64_t count, WeightFormat format,
                                     QuantizedInputs& to) {
  constexpr int kVectors = kChunkCols / kLanes;
  Floats values[kVectors];
  Ints peak = {};  // Compared as integers, so that a NaN wins and reaches the scale.
  LOCKSTEP_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    values[v] = load_up_to(from + v * kLanes, count - v * kLanes);
    const Ints size = as<Ints>(magnitude(values[v]));
    peak = peak > size ? peak : size;
  }
  to.scale = __builtin_bit_cast(float, max_of_lanes(peak)) * (1.0F / 127);
  const Floats inverse = splat(to.scale >= std::numeric_limits<float>::min() ? 1 / to.scale : 0);
  Words total = {};
  LOCKSTEP_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Floats rounder = splat(emulated::kRounder);
    const Words levels = as<Words>(mul_add(values[v], inverse, rounder)) - as<Words>(rounder);
    store_bytes(to.levels + v * kLanes, as<Ints>(levels));
    total += levels;
  }
  if (format != WeightFormat::Fp4) {
    to.total = static_cast<int16_t>(sum_of_lanes(total));
  } else if constexpr (kShortInt4Sums) {
    // The low sum takes the first two of every four inputs. Both may wrap on the way, but their ends fit.
    const Words starts = total * static_cast<uint32_t>(-kFp4Offset);
    const auto in_low = as<Words>((lane_numbers() & 2) == 0);
    to.fp4_start =
        static_cast<int32_t>((sum_of_lanes(starts & in_low) & 0xffff) | sum_of_lanes(starts & ~in_low) << 16);
  } else {
    to.fp4_start = -kFp4Offset * static_cast<int16_t>(sum_of_lanes(total));
  }
}

inline void stage_inputs(const GemmJob& job, Range rows) {
  const WeightFormat format = job.layout.format;
  const int64_t bytes = staged_chunk_bytes(format, kBf16Dot);
  const int64_t stride = job.tile_rows * bytes;
  const int64_t cols = job.args.weight.shape.cols;
  const int64_t chunks = job.layout.chunks;
  const int32_t* const order = job.args.weight.input_order;
  const float* const scales = job.args.weight.input_scales;
  const bool narrow = kBf16Dot && format == WeightFormat::BF16;
  float ordered[kChunkCols];
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* const inputs = floats(job.args.in, job.in_rows != nullptr ? job.in_rows[row] : row);
    const auto chunk_at = [&](int64_t col) -> const float* {
      if (order == nullptr) return inputs + col;
      for (int64_t i = 0; i < chunk_cols(format); ++i)
        ordered[i] = order[col + i] < 0 ? 0 : inputs[order[col + i]];
      for (int64_t i = 0; scales != nullptr && i < chunk_cols(format); ++i) ordered[i] *= scales[col + i];
      return ordered;
    };
    std::byte* to = job.staged + row / job.tile_rows * chunks * stride + row % job.tile_rows * bytes;
    if (is_integer(format)) {
      for (int64_t col = 0; col < cols; col += kChunkCols, to += stride)
        quantize_inputs(chunk_at(col), cols - col, format, *reinterpret_cast<QuantizedInputs*>(to));
      continue;
    }
    for (int64_t col = 0; col < cols; col += 16, to += stride) {
      const float* from = chunk_at(col);
      LOCKSTEP_UNROLL
      for (int64_t i = 0; i < 16; i += kLanes) {
        const Floats values = load_up_to(from + i, cols - col - i);
        narrow ? store(to + 2 * i, narrow_bf16(values)) : store(to + 4 * i, values);
      }
    }
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
