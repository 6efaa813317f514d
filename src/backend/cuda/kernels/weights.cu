#include "backend/cuda/kernels/weights.h"

#include "backend/cuda/kernels/fp8_rows.h"
#include "backend/cuda/kernels/weight_loads.h"
#include "core/philox.h"

namespace lockstep::cuda {
namespace {

constexpr int kMaxThreads = 512;

Grid block_per_row(int64_t rows, int64_t cols) {
  return {.x = rows,
          .threads = threads_for(ceil_div(cols, kVector), kMaxThreads),
          .shared_bytes = sizeof(WarpValues)};
}

struct ExpandParams {
  Weights weights;
  int64_t first_token;
  const int32_t* tokens;  // Null to take every row in turn.
  const int32_t* chosen;
  Matrix out;
};

__global__ void __launch_bounds__(kMaxThreads) expand_rows_kernel(const ExpandParams p) {
  await_inputs();
  int64_t row = blockIdx.x;
  if (p.tokens != nullptr) {
    const int token = p.tokens[row];
    row = (token >= 0 ? token : max(p.chosen[-1 - token], 0)) - p.first_token;
  }
  const bool held = row >= 0 && row < p.weights.rows;
  for (int col = thread_id() * kVector; col < p.out.cols; col += thread_count() * kVector) {
    store8(p.out, blockIdx.x, col, held ? load_weights(p.weights, static_cast<int>(row), col) : Floats{});
  }
}

struct QuantizeParams {
  Matrix in;
  Fp8Rows out;
};

__global__ void __launch_bounds__(kMaxThreads) quantize_fp8_kernel(const QuantizeParams p) {
  await_inputs_and_hold_next();
  quantize_fp8_row(p.in, blockIdx.x, p.out);
}

struct RandomParams {
  Weights weights;
  uint64_t seed;
  float bound;
};

// Padding columns get weights too, which is harmless: the inputs that they meet are zero.
__global__ void __launch_bounds__(kMaxThreads) randomize_kernel(const RandomParams p) {
  await_inputs_and_hold_next();
  const Weights& w = p.weights;
  const uint32_t row = blockIdx.x;
  std::byte* values = w.values + row * w.row_bytes;
  for (int col = thread_id() * kVector; col < w.padded_cols; col += thread_count() * kVector) {
    const PhiloxWords bits = philox(p.seed, {{static_cast<uint32_t>(col), row, 0, 0}});
    Floats even;
#pragma unroll
    for (int i = 0; i < kVector; ++i) even[i] = (bits.word[i / 2] >> (i % 2 * 16) & 0xffffU) * 0x1p-15F - 1;
    const Quantization element = w.format.element;
    if (element == Quantization::None) {
      store8(Matrix{values, w.dtype, 1, w.padded_cols, 0}, 0, col, scaled(even, p.bound));
    } else if (element == Quantization::Fp8) {
      *reinterpret_cast<uint2*>(values + col) = pack_fp8(scaled(even, kFp8Max));
    } else if (element == Quantization::Int8) {
      *reinterpret_cast<uint2*>(values + col) = {bits.word[0], bits.word[1]};
    } else {
      *reinterpret_cast<uint32_t*>(values + col / 2) = bits.word[0];
    }
  }
  const float largest = w.format.element == Quantization::Fp8    ? kFp8Max
                        : w.format.element == Quantization::Int8 ? 128
                        : w.format.element == Quantization::Fp4  ? 12
                                                                 : 8;
  for (int group = thread_id(); group < w.row_groups; group += thread_count()) {
    store1({w.scales, w.format.scale_type, w.padded_rows, w.row_groups, w.row_groups}, row, group,
           p.bound / largest);
    if (w.format.zero_points) w.zeros[int64_t{row} * w.row_groups + group] = std::byte{0};
  }
}

}  // namespace

Weights weights_of(const PackedMatrix& matrix, DType dtype) {
  const MatrixShape& shape = matrix.shape;
  const QuantFormat& format = shape.format;
  Weights w{.values = matrix.data,
            .input_order = matrix.input_order,
            .input_scales = matrix.input_scales,
            .dtype = dtype,
            .format = format,
            .rows = static_cast<int>(shape.rows),
            .cols = static_cast<int>(shape.cols),
            .padded_rows = static_cast<int>(round_up(shape.rows, kTileRows)),
            .padded_cols = static_cast<int>(round_up(shape.cols, kChunkCols))};
  w.row_bytes = format.is_quantized() ? format.value_bytes(shape.cols) : w.padded_cols * size_of(dtype);
  w.row_groups = format.is_quantized() ? static_cast<int>(format.groups(shape.cols)) : 0;
  if (format.group > 0)
    w.group_reciprocal = ceil_div(int64_t{1} << Weights::kReciprocalBits, format.group / kChunkCols);
  if (matrix.data != nullptr) {
    w.scales = matrix.data + w.value_bytes();
    w.zeros = w.scales + w.scale_bytes();
  }
  return w;
}

Weights Weights::row_range(int64_t first, int64_t count) const {
  Weights part = *this;
  part.values += first * row_bytes;
  part.scales += first * row_scale_bytes();
  part.zeros += first * row_zero_bytes();
  part.rows = static_cast<int>(count);
  part.padded_rows = static_cast<int>(round_up(count, kTileRows));
  return part;
}

void embed_rows(const Queue& queue, const Weights& table, int64_t first_token, const int32_t* tokens,
                const int32_t* chosen, const Matrix& out) {
  launch(queue, "the embedding", block_per_row(out.rows, out.cols), expand_rows_kernel,
         ExpandParams{table, first_token, tokens, chosen, out});
}

void dequantize(const Queue& queue, const Weights& weights, const Matrix& out) {
  launch(queue, "dequantization", block_per_row(out.rows, out.cols), expand_rows_kernel,
         ExpandParams{weights, 0, nullptr, nullptr, out});
}

void quantize_fp8_rows(const Queue& queue, const Matrix& in, const Fp8Rows& out) {
  launch(queue, "FP8 quantization", block_per_row(in.rows, in.cols), quantize_fp8_kernel,
         QuantizeParams{in, out});
}

void randomize(const Queue& queue, const Weights& weights, uint64_t seed, float bound) {
  launch(queue, "the random fill", block_per_row(weights.padded_rows, weights.padded_cols), randomize_kernel,
         RandomParams{weights, seed, bound});
}

}  // namespace lockstep::cuda
