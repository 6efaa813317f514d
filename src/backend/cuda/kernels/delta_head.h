#pragma once

#include "backend/cuda/kernels/arithmetic.h"
#include "backend/cuda/kernels/delta.h"
#include "backend/cuda/kernels/vectors.h"

namespace lockstep::cuda {

// What a block of either delta kernel works on: value head blockIdx.y of a run, and as many as `most_columns`
// of its columns from `first_column`. That may be none at all.
struct DeltaHead {
  int index;
  float dt_bias;
  float decay_rate;
  Matrix q;
  Matrix k;
  Matrix v;
  Matrix out;
  float* state;  // [v.cols, k.cols]

  __device__ __forceinline__ DeltaHead(const DeltaScanArgs& a, const Run& run, int first_column,
                                       int most_columns)
      : index(static_cast<int>(blockIdx.y)), dt_bias(a.dt_bias[index]), decay_rate(a.a[index]) {
    const int key_head = index / (static_cast<int>(a.heads) / static_cast<int>(a.key_heads));
    const int columns = min(most_columns, static_cast<int>(a.value_dim) - first_column);
    q = slice(a.q, key_head * a.key_dim, a.key_dim);
    k = slice(a.k, key_head * a.key_dim, a.key_dim);
    v = slice(a.v, index * a.value_dim + first_column, columns);
    out = slice(a.out, index * a.value_dim + first_column, columns);
    state = reinterpret_cast<float*>(a.state.base + run.slot * a.state.stride +
                                     index * state_bytes(a.key_dim, a.value_dim)) +
            first_column * a.key_dim;
  }

  __device__ __forceinline__ float log_decay(float dt) const { return decay_rate * softplus(dt + dt_bias); }
};

// What normalizes a query or key with this sum of squares.
__device__ __forceinline__ float inverse_norm(float squares) { return rsqrtf(squares + kDeltaNormEpsilon); }

}  // namespace lockstep::cuda
