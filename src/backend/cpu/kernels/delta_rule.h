#pragma once

#include "backend/cpu/kernels/mamba.h"
#include "backend/cpu/kernels/norm.h"

// The gated delta rule. Each lane is one dimension of a head's values, stepped through its tokens in order,
// so a sequence may be cut anywhere. A head's state is [group of values stepped together, key_dim, value].
namespace lockstep::cpu::LOCKSTEP_PATH {

// What all dimensions of a head share for one token. q and k are not yet normed.
struct DeltaToken {
  const float* q;
  const float* k;
  float q_scale;
  float k_scale;
  float decay;
  float beta;
};

inline DeltaToken delta_token(const DeltaScanArgs& args, int64_t row, int64_t head) {
  const int64_t dim = args.key_dim;
  const int64_t column = head / (args.heads / args.key_heads) * dim;
  const float* q = floats(args.q, row) + column;
  const float* k = floats(args.k, row) + column;
  return {q,
          k,
          1 / std::sqrt((sum_of_squares(q, dim) + kDeltaNormEpsilon) * static_cast<float>(dim)),
          1 / std::sqrt(sum_of_squares(k, dim) + kDeltaNormEpsilon),
          exp(softplus(splat(floats(args.dt, row)[head] + args.dt_bias[head])) * args.a[head])[0],
          sigmoid(splat(floats(args.beta, row)[head]))[0]};
}

// Steps `Vectors` vectors of a head's values, from `first`, through `tokens`, which stand for `rows`.
template <int Vectors>
void step_delta_values(const DeltaScanArgs& args, const DeltaToken* tokens, Range rows, int64_t head,
                       int64_t first, float* head_state) {
  const int64_t dim = args.key_dim;
  const int64_t count = Vectors == 1 ? args.value_dim - first : Vectors * kLanes;
  const int64_t column = head * args.value_dim + first;
  float* const state = head_state + first * dim;
  // What the state holds for the token's key. Each token sums the next one's as it writes the state.
  Floats recalled[Vectors] = {};
  for (int64_t n = 0; n < dim; ++n) {
    LOCKSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v)
      recalled[v] = mul_add(load(state + (n * Vectors + v) * kLanes), splat(tokens[0].k[n]), recalled[v]);
  }
  for (int64_t index = 0; index < rows.size(); ++index) {
    const DeltaToken token = tokens[index];
    const float* const next_k = tokens[std::min(index + 1, rows.size() - 1)].k;
    const float* const values = floats(args.v, rows.begin + index) + column;
    const Floats decay = splat(token.decay);
    // The next state in memory is usually the next to be stepped.
    const int64_t ahead = rows.size() == 1 ? dim * Vectors * kLanes * 4 : 0;
    Floats correction[Vectors];
    Floats y[Vectors] = {};
    LOCKSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats value = load_up_to(values + v * kLanes, count - v * kLanes);
      correction[v] = (value - recalled[v] * (token.decay * token.k_scale)) * (token.beta * token.k_scale);
      recalled[v] = Floats{};
      prefetch(values + v * kLanes, args.v.stride * 4);
    }
    for (int64_t n = 0; n < dim; ++n) {
      const Floats k_n = splat(token.k[n]);
      const Floats q_n = splat(token.q[n]);
      const Floats next_k_n = splat(next_k[n]);
      LOCKSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* at = state + (n * Vectors + v) * kLanes;
        prefetch(at, ahead);
        const Floats h = mul_add(decay, load(at), correction[v] * k_n);
        store(at, h);
        y[v] = mul_add(h, q_n, y[v]);
        recalled[v] = mul_add(h, next_k_n, recalled[v]);
      }
    }
    float* const out = floats(args.out, rows.begin + index) + column;
    LOCKSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v) store_up_to(out + v * kLanes, y[v] * token.q_scale, count - v * kLanes);
  }
}

inline void delta_scan(const Run& run, const DeltaScanArgs& args, int64_t head) {
  constexpr int64_t kBlockTokens = 16;  // Their q and k stay in the first-level cache.
  // Stepped together. Their state stays there too: 16 KB, with keys of 128 and the widest vectors.
  constexpr int kVectors = 2;
  const int64_t bytes = state_bytes(args.key_dim, args.value_dim);
  float* const state = slot_of(args.state, run) + head * bytes / 4;
  if (run.position == 0) std::memset(state, 0, bytes);
  const int64_t end = run.first_row + run.length;
  for (int64_t row = run.first_row; row < end; row += kBlockTokens) {
    const Range rows{row, std::min(end, row + kBlockTokens)};
    DeltaToken tokens[kBlockTokens] = {};
    for (int64_t i = 0; i < rows.size(); ++i) tokens[i] = delta_token(args, row + i, head);
    int64_t first = 0;
    for (; first + kVectors * kLanes <= args.value_dim; first += kVectors * kLanes)
      step_delta_values<kVectors>(args, tokens, rows, head, first, state);
    for (; first < args.value_dim; first += kLanes)
      step_delta_values<1>(args, tokens, rows, head, first, state);
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
