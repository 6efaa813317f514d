#pragma once

#include "backend/args/dense.h"
#include "backend/step.h"

// The arguments of the ops that pass information between tokens. ops.h has the conventions.
namespace lockstep {

// One layer's share of every page, or of every state slot: entry i is at base + i * stride. Both are
// multiples of 256. The layout within an entry is the back end's own.
struct CacheView {
  std::byte* base = nullptr;
  int64_t stride = 0;
};

enum class RotaryPairs { Adjacent, Halves };  // Dimensions (2i, 2i + 1), or (i, i + rotary_dim / 2).

// Rotates q and k, stores k and v in the cache, and attends causally over each run's pages. Query head h
// reads KV head h / (heads / kv_heads), and a key's score is cap(scale * q . k) + key_bias. The result
// replaces q; k and v are left unspecified.
struct AttentionArgs {
  Matrix q;  // [heads * head_dim]
  Matrix k;  // [kv_heads * head_dim]
  Matrix v;  // [kv_heads * head_dim]
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  float scale = 0;
  int64_t rotary_dim = 0;  // The dimensions of each head that rotate, from the first; even, or 0.
  RotaryPairs pairs = RotaryPairs::Adjacent;
  const float* rotary_table = nullptr;       // [positions, rotary_dim / 2, (cos, sin)]
  CacheView cache;                           // DeviceMemory::page_bytes(kv_heads, head_dim) of each page.
  const float* long_rotary_table = nullptr;  // Optional: takes the other's place where Run::is_long.
  int64_t window = 0;                        // See first_visible().
  float score_cap = 0;                       // If above 0, cap(x) = score_cap * tanh(x / score_cap).
  // Optional, [heads, key_bias_stride], by the key's position: ALiBi. Its values may be large, so a back end
  // subtracts the one at the query's position, which softmax cancels.
  const float* key_bias = nullptr;
  int64_t key_bias_stride = 0;
  // Optional, [heads], and never with key_bias: the score of one more key, whose value is zero.
  const float* sinks = nullptr;

  constexpr int32_t first_page_of(const Run& run) const {
    return window > 0 ? run.first_window_page : run.first_page;
  }
  constexpr const float* rotary_table_of(const Run& run) const {
    return run.is_long != 0 && long_rotary_table != nullptr ? long_rotary_table : rotary_table;
  }
};

// out_t = silu(bias + sum over j of weight[j] * in_(t - taps + 1 + j)), per channel, within each sequence.
struct ConvArgs {
  Matrix in;
  const float* weight = nullptr;  // [taps, channels]
  const float* bias = nullptr;    // Optional.
  int64_t taps = 0;               // 1 to kMaxConvTaps.
  CacheView window;               // state_bytes(taps - 1, channels) of each slot.
  Matrix out;                     // Does not overlap `in`.
};
inline constexpr int64_t kMaxConvTaps = 8;

// Room for `per_channel` fp32 values for each channel, with the channels padded for whole vectors.
constexpr int64_t state_bytes(int64_t per_channel, int64_t channels) {
  return round_up(per_channel * round_up(channels, 16) * 4, 256);
}
inline constexpr int64_t kMaxStateSize = 256;

// Mamba-1, for channel c and state index n:
//   dt = softplus(dt_weight * dt_low + dt_bias);  h[c,n] = exp(dt[c] a[n,c]) h[c,n] + dt[c] b[n] x[c]
//   out[c] = (sum over n of h[c,n] c[n] + d[c] x[c]) * silu(z[c])
struct SelectiveScanArgs {
  Matrix x;                // [channels]
  Matrix z;                // [channels]
  Matrix dt_low;           // [dt rank]
  Matrix b;                // [state size]
  Matrix c;                // [state size]
  PackedMatrix dt_weight;  // [channels, dt rank], never quantized.
  const float* dt_bias = nullptr;
  const float* a = nullptr;  // [state size, channels], already -exp(A_log).
  const float* d = nullptr;
  CacheView state;  // state_bytes(state size, channels) of each slot.
  Matrix out;       // Overlaps no input, so it may hold dt on the way.
};

// Mamba-2, for head j, its channel p and the head's group g:
//   dt = clamp(softplus(dt[j] + dt_bias[j]));  h[j,p,n] = exp(dt a[j]) h[j,p,n] + dt b[g,n] x[j,p]
//   out[j,p] = (sum over n of h[j,p,n] c[g,n] + d[j] x[j,p]) * silu(z[j,p])
struct SsdScanArgs {
  Matrix x;   // [heads * head_dim]
  Matrix z;   // [heads * head_dim]
  Matrix dt;  // [heads]
  Matrix b;   // [groups * state_size]
  Matrix c;   // [groups * state_size]
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t state_size = 0;
  // Head j's group is (head_offset + j) / heads_per_group: a rank's heads may begin inside a group.
  int64_t heads_per_group = 0;
  int64_t head_offset = 0;
  const float* dt_bias = nullptr;
  float dt_min = 0;
  float dt_max = 0;
  const float* a = nullptr;  // [heads], already -exp(A_log).
  const float* d = nullptr;  // [heads]
  CacheView state;           // heads * state_bytes(state_size, head_dim) of each slot.
  Matrix out;                // Overlaps no input.
};

// The gated delta rule, for value head j and its key head j / (heads / key_heads), with a state h[n,p] over
// the key's dimensions n and the value's p. First q and k are divided by sqrt(their sum of squares +
// kDeltaNormEpsilon), and q by sqrt(key_dim) too. Then:
//   h *= exp(a[j] softplus(dt[j] + dt_bias[j]))
//   h[n,p] += k[n] sigmoid(beta[j]) (v[p] - sum over m of k[m] h[m,p])
//   out[j,p] = sum over n of q[n] h[n,p]
struct DeltaScanArgs {
  Matrix q;     // [key_heads * key_dim]
  Matrix k;     // [key_heads * key_dim]
  Matrix v;     // [heads * value_dim]
  Matrix dt;    // [heads]
  Matrix beta;  // [heads]
  int64_t key_heads = 0;
  int64_t heads = 0;
  int64_t key_dim = 0;    // At most kMaxStateSize.
  int64_t value_dim = 0;  // Likewise.
  const float* dt_bias = nullptr;
  const float* a = nullptr;  // [heads], already -exp(A_log).
  CacheView state;           // heads * state_bytes(key_dim, value_dim) of each slot.
  Matrix out;                // Overlaps no input.
};
inline constexpr float kDeltaNormEpsilon = 1e-6F;

}  // namespace lockstep
