#pragma once

#include <cstdint>
#include <optional>

#include "backend/step.h"
#include "core/matrix.h"
#include "core/quantize.h"

// What a model's forward pass is written in. Unless noted, pointers are device memory, matrices have one
// row per token of the step and the back end's activation dtype, and sums are kept in fp32. Matrices may be
// column ranges of wider ones, so only their element's alignment is certain. `const float*` parameters are
// dense, start on a 16-byte boundary, and where marked optional may be null.
namespace lockstep {

// A weight matrix [rows = outputs, cols = inputs], in the back end's dtype unless it is quantized.
struct MatrixShape {
  int64_t rows = 0;
  int64_t cols = 0;
  QuantFormat format;

  auto operator<=>(const MatrixShape&) const = default;
};

// Laid out as only the back end knows.
struct PackedMatrix {
  std::byte* data = nullptr;
  MatrixShape shape;
  // Optional, [shape.cols]: the input that each column multiplies, or -1 for a column of padding. It brings
  // together inputs that share a scale. shape.cols is then a multiple of kChunkCols, and the format is
  // quantized but not kFp8ByRow.
  const int32_t* input_order = nullptr;
  const float* input_scales =
      nullptr;  // Optional, with input_order: each column's input is first multiplied by one.
};

// One layer's share of every page, or of every state slot: entry i is at base + i * stride. Both are
// multiples of 256. The layout within an entry is the back end's own.
struct CacheView {
  std::byte* base = nullptr;
  int64_t stride = 0;
};

// out = table[token], on all ranks. Each rank holds the rows split_evenly(vocab, ranks, rank), so that a
// tied head can be the same matrix. The table has no input_order.
struct EmbedArgs {
  PackedMatrix table;
  int64_t first_token = 0;
  Matrix out;  // Summed over ranks, so it lies where LinearArgs::reduce requires.
};

enum class Activation {
  None,
  GeluTanh,
  GeluErf,
  Relu,
  Silu,
  SoftCap,  // cap * tanh(x / cap), with LinearArgs::cap.
  // Gates: weight rows 2i and 2i + 1 give g and u, and output column i is the function of g, times u.
  SiluGate,
  GeluTanhGate,
};
constexpr bool is_gate(Activation activation) { return activation >= Activation::SiluGate; }

// out = activation(in * weight^T + bias). `in` may first be rounded to the weights' dtype. For int8 and int4
// weights, the CPU rounds it to 8 bits in chunks of kChunkCols and multiplies integers.
struct LinearArgs {
  Matrix in;
  PackedMatrix weight;
  const float* bias = nullptr;  // Optional, [weight rows].
  Activation activation = Activation::None;
  int64_t activation_from = 0;  // Earlier columns are left as they are. 0 with a gate.
  // Sums `out` over the ranks afterwards, with no bias or activation. Whole strides are summed, so columns
  // past out.cols ride along. `out` then starts at column 0 of Memory::Collective.
  bool reduce = false;
  Matrix out;             // Activation dtype or fp32.
  int64_t bias_from = 0;  // The bias is zero before this column, so a back end need not add it there.
  float cap = 0;          // For Activation::SoftCap.
};

enum class NormKind { Layer, Rms };

// residual += (delta + bias) * multiplier; out = norm(residual) * weight + norm_bias.
struct AddNormArgs {
  Matrix delta;                 // Activation dtype or fp32.
  const float* bias = nullptr;  // Optional.
  // Completes a GroupNormScope::Deferred norm if above 0: the column just past delta.cols holds S, and delta
  // (fp32) is first scaled by 1 / sqrt(S / deferred_width + epsilon).
  int64_t deferred_width = 0;
  // Optional, [positions, cols]: the row at each token's position is added too.
  const float* position_table = nullptr;
  bool first = false;  // The residual counts as zero, whatever it holds.
  Matrix residual;     // fp32.
  NormKind kind = NormKind::Layer;
  float epsilon = 0;
  const float* weight = nullptr;     // Optional: without it there is no norm, and out = residual.
  const float* norm_bias = nullptr;  // Optional.
  Matrix out;                        // Activation dtype or fp32.
  float multiplier = 1;
  bool replaces_residual = false;  // The residual becomes `out`, before that is rounded.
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

enum class GroupNormScope {
  Local,     // Every group lies within this rank's columns.
  AllRanks,  // Groups span ranks: `sums` [groups in all] is scratch in Memory::Collective.
  Deferred,  // One group: x is only weighted, and `sums` [1] gets its sum of squares for add_norm to apply.
};

// In place: x = x / sqrt(mean of x^2 over the column's group + epsilon) * weight.
struct GroupNormArgs {
  Matrix x;
  int64_t group_width = 0;
  int64_t first_column = 0;  // Where x begins among the columns of all ranks; 0 unless scope is AllRanks.
  float epsilon = 0;
  const float* weight = nullptr;  // Optional, [x.cols].
  GroupNormScope scope = GroupNormScope::Local;
  Matrix sums;  // fp32.
};

// out[i] = in[step.output_rows[i]].
struct GatherArgs {
  Matrix in;
  Matrix out;
};

// A norm and an MLP: `up` reads norm.out, and `down` reads columns that include all that `up` activates.
struct NormMlpArgs {
  AddNormArgs norm;
  LinearArgs up;
  // For a parallel block with one norm, as in GPT-J. It runs between the two products, on the columns of
  // up.out before up.activation_from.
  std::optional<AttentionArgs> attention;
  LinearArgs down;
};

// Calls may return before the work is done; they take effect in order. A row's result never depends on the
// other rows, or on how its sequence was cut into runs: always on the CPU, and on a GPU if deterministic.
class Ops {
 public:
  virtual ~Ops() = default;

  virtual void embed(const Step& step, const EmbedArgs& args) = 0;
  virtual void linear(const LinearArgs& args) = 0;
  virtual void add_norm(const Step& step, const AddNormArgs& args) = 0;
  virtual void attention(const Step& step, const AttentionArgs& args) = 0;
  virtual void causal_conv(const Step& step, const ConvArgs& args) = 0;
  virtual void selective_scan(const Step& step, const SelectiveScanArgs& args) = 0;
  virtual void ssd_scan(const Step& step, const SsdScanArgs& args) = 0;
  virtual void group_norm(const GroupNormArgs& args) = 0;
  virtual void gather_rows(const Step& step, const GatherArgs& args) = 0;

  // Fused ops give the same bits as these calls in turn. A back end overrides one to save a pass or a launch.
  // `projection` reads norm.out.
  virtual void norm_linear(const Step& step, const AddNormArgs& norm, const LinearArgs& projection) {
    add_norm(step, norm);
    linear(projection);
  }
  virtual void norm_mlp(const Step& step, const NormMlpArgs& args) {
    norm_linear(step, args.norm, args.up);
    if (args.attention) attention(step, *args.attention);
    linear(args.down);
  }

  // For profilers and error messages: the ops that follow belong to this layer.
  virtual void begin_layer(int /*layer*/) {}
};

}  // namespace lockstep
