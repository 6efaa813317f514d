#pragma once

#include "backend/cuda/kernels/arithmetic.h"
#include "backend/cuda/kernels/linear.h"
#include "backend/cuda/kernels/vectors.h"

// Applies an Epilogue to a product's sums, and stores the results.
namespace lockstep::cuda {

__device__ __forceinline__ float gated(const Epilogue& e, float gate, float up) {
  if (e.activation == Activation::ClampedGate) {
    // Comparisons keep a NaN, which fminf would drop.
    const float g = gate > e.cap ? e.cap : gate;
    const float u = up > e.cap ? e.cap : up < -e.cap ? -e.cap : up;
    return times_sigmoid(g, kClampedGateSlope * g) * (u + 1);
  }
  return (e.activation == Activation::SiluGate ? silu(gate) : gelu_tanh(gate)) * up;
}

__device__ __forceinline__ float activate(const Epilogue& e, float x) {
  switch (e.activation) {
    case Activation::SoftCap: return soft_cap(x, e.cap);
    case Activation::GeluTanh: return gelu_tanh(x);
    case Activation::GeluErf: return 0.5F * x * (1 + erff(x * 0.70710678119F));
    case Activation::Relu: return x < 0 ? 0 : x;
    case Activation::ReluSquared: return x < 0 ? 0 : x * x;
    case Activation::Silu: return silu(x);
    default: return x;
  }
}

// Finishes the sums of weight rows `first` (even) and `first + 1`.
__device__ __forceinline__ void finish_pair(const Epilogue& e, int weight_rows, int64_t token, int first,
                                            float2 sums) {
  const bool both = first + 1 < weight_rows;
  if (e.bias != nullptr) sums = {sums.x + e.bias[first], both ? sums.y + e.bias[first + 1] : 0};
  if (is_gate(e.activation)) {
    store1(e.out, token, first / 2, gated(e, sums.x, sums.y));
    return;
  }
#pragma unroll 1
  for (int col = first; col <= first + (both ? 1 : 0); ++col) {
    const float sum = col == first ? sums.x : sums.y;
    store1(e.out, token, col, col >= e.activation_from ? activate(e, sum) : sum);
  }
}

// Finishes eight columns of e.out from `col`. sums_from(first) gives the sums of eight weight rows.
template <class Sums>
__device__ __forceinline__ void finish_eight(const Epilogue& e, int64_t weight_rows, int64_t token,
                                             int64_t col, const Sums& sums_from) {
  const auto biased = [&](int64_t first) {
    Floats v = sums_from(first);
    if (e.bias != nullptr) {
      const Floats bias = load8(e.bias + first, weight_rows - first);
#pragma unroll
      for (int i = 0; i < kVector; ++i) v[i] += bias[i];
    }
    return v;
  };
  Floats v;
  if (is_gate(e.activation)) {
    const Floats low = biased(2 * col);
    const Floats high = biased(2 * col + kVector);
#pragma unroll
    for (int i = 0; i < kVector / 2; ++i) {
      v[i] = gated(e, low[2 * i], low[2 * i + 1]);
      v[i + kVector / 2] = gated(e, high[2 * i], high[2 * i + 1]);
    }
  } else {
    v = biased(col);
    if (e.activation != Activation::None) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) v[i] = col + i >= e.activation_from ? activate(e, v[i]) : v[i];
    }
  }
  store8(e.out, token, col, v);
}

}  // namespace lockstep::cuda
