#pragma once

#include "backend/cuda/kernels/queue.h"
#include "backend/ops.h"

namespace lockstep::cuda {

// A packed matrix is row-major, so that our kernels and cuBLASLt read the same bytes. Zeros pad it to whole
// tensor-core tiles and quantization groups. Its scales follow it: one fp16 for each group of Int8 and Int4,
// or one fp32 for each row of Fp8 (E4M3).
struct Weights {
  std::byte* values = nullptr;
  std::byte* scales = nullptr;
  DType dtype = DType::F32;  // Unless quantized.
  Quantization quantization = Quantization::None;
  int rows = 0;
  int cols = 0;
  int padded_rows = 0;
  int padded_cols = 0;
  int64_t row_bytes = 0;
  int64_t row_scale_bytes = 0;

  int64_t value_bytes() const { return round_up(padded_rows * row_bytes, 256); }
  int64_t total_bytes() const { return value_bytes() + round_up(padded_rows * row_scale_bytes, 256); }
  // `first` is a multiple of kTileRows.
  Weights row_range(int64_t first, int64_t count) const;
};

inline constexpr int kTileRows = 16;

// Room for rows in E4M3, each with a scale of its own and padded with zeros to `row_bytes`.
struct Fp8Rows {
  std::byte* values = nullptr;
  int64_t row_bytes = 0;
  float* scales = nullptr;
};

// matrix.data may be null, to learn sizes.
Weights weights_of(const PackedMatrix& matrix, DType dtype);

// `chosen` resolves sampled_token() ids. Rows of other ranks' tokens are zero.
void embed_rows(const Queue& queue, const Weights& table, int64_t first_token, const int32_t* tokens,
                const int32_t* chosen, const Matrix& out);
// Fills `out`, which has the padded shape.
void dequantize(const Queue& queue, const Weights& weights, const Matrix& out);
void quantize_fp8_rows(const Queue& queue, const Matrix& in, const Fp8Rows& out);
void randomize(const Queue& queue, const Weights& weights, uint64_t seed, float bound);

}  // namespace lockstep::cuda
