#pragma once

#include "backend/cpu/kernels/math.h"

// The arithmetic around the experts' own products, which are gemm.h's.
namespace lockstep::cpu::LOCKSTEP_PATH {

// Each logit has a vector of sums to itself, so the tile's size does not change its bits.
template <int Rows, int Outputs>
void router_tile(const Matrix& in, const float* weight, int64_t row, int64_t output, const Matrix& logits) {
  const int64_t cols = in.cols;
  const int64_t stride = in.stride;
  const float* const inputs = floats(in, row);
  const float* const weights = weight + output * cols;
  Floats sums[Rows][Outputs] = {};
  for (int64_t i = 0; i < cols; i += kLanes) {
    LOCKSTEP_UNROLL
    for (int o = 0; o < Outputs; ++o) {
      const Floats w = load_up_to(weights + o * cols + i, cols - i);
      LOCKSTEP_UNROLL
      for (int r = 0; r < Rows; ++r)
        sums[r][o] = mul_add(load_up_to(inputs + r * stride + i, cols - i), w, sums[r][o]);
    }
  }
  LOCKSTEP_UNROLL
  for (int r = 0; r < Rows; ++r) {
    LOCKSTEP_UNROLL
    for (int o = 0; o < Outputs; ++o) floats(logits, row + r)[output + o] = sum_of_lanes(sums[r][o]);
  }
}

template <int Rows>
void router_rows(const Matrix& in, const float* weight, int64_t row, Range outputs, const Matrix& logits) {
  constexpr int kOutputs = 4;
  int64_t output = outputs.begin;
  for (; output + kOutputs <= outputs.end; output += kOutputs)
    router_tile<Rows, kOutputs>(in, weight, row, output, logits);
  for (; output < outputs.end; ++output) router_tile<Rows, 1>(in, weight, row, output, logits);
}

inline void router_logits(const Matrix& in, const float* weight, Range rows, Range outputs,
                          const Matrix& logits) {
  constexpr int kRows = 3;
  int64_t row = rows.begin;
  for (; row + kRows <= rows.end; row += kRows) router_rows<kRows>(in, weight, row, outputs, logits);
  for (; row < rows.end; ++row) router_rows<1>(in, weight, row, outputs, logits);
}

inline void add_scaled(float* sums, const float* values, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats sum =
        mul_add(load_up_to(values + i, count - i), splat(factor), load_up_to(sums + i, count - i));
    store_up_to(sums + i, sum, count - i);
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
