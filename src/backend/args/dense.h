#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "core/quantize.h"

// The arguments of the ops that work on each token alone. ops.h has the conventions.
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
  ReluSquared,
  Silu,
  SoftCap,  // cap * tanh(x / cap), with LinearArgs::cap.
  // Gates: weight rows 2i and 2i + 1 give g and u, and output column i is the function of g, times u.
  SiluGate,
  GeluTanhGate,
  // gpt-oss's: g sigmoid(kClampedGateSlope g) (u + 1), once g is at most LinearArgs::cap and u within ±cap.
  ClampedGate,
};
inline constexpr float kClampedGateSlope = 1.702F;
constexpr bool is_gate(Activation activation) { return activation >= Activation::SiluGate; }

// out = activation(in * weight^T + bias). `in` may first be rounded to the weights' dtype. For int8, int4 and
// fp4 weights, the CPU rounds it to 8 bits in chunks of kChunkCols and multiplies integers.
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
  float cap = 0;          // For Activation::SoftCap and ClampedGate.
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

// In place: x *= sigmoid(gate), or with `by_silu`, x *= silu(gate).
struct GateArgs {
  Matrix x;
  Matrix gate;  // As large as x.
  bool by_silu = false;
};

}  // namespace lockstep
