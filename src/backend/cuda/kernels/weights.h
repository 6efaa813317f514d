#pragma once

#include "backend/cuda/kernels/queue.h"
#include "backend/ops.h"

namespace lockstep::cuda {

// A packed matrix is row-major, so that our kernels and cuBLASLt read the same bytes. Zeros pad it to whole
// tensor-core tiles and chunks. Its scales and then its zero points follow it, all three as in PackedLevels.
struct Weights {
  std::byte* values = nullptr;
  std::byte* scales = nullptr;
  std::byte* zeros = nullptr;
  // These two are as in PackedMatrix. Gemm applies them to the inputs before a product.
  const int32_t* input_order = nullptr;
  const float* input_scales = nullptr;
  DType dtype = DType::F32;  // Unless quantized.
  QuantFormat format;
  int rows = 0;
  int cols = 0;
  int padded_rows = 0;
  int padded_cols = 0;
  int64_t row_bytes = 0;
  int row_groups = 0;
  // 2^kReciprocalBits over the chunks in a group, rounded up, since a GPU has no quick division.
  uint64_t group_reciprocal = 0;
  static constexpr int kReciprocalBits = 40;  // The quotient is exact for up to 2^20 chunks in a row.

  int64_t row_scale_bytes() const { return row_groups * size_of(format.scale_type); }
  int64_t row_zero_bytes() const { return format.zero_points ? row_groups : 0; }
  int64_t value_bytes() const { return round_up(padded_rows * row_bytes, 256); }
  int64_t scale_bytes() const { return round_up(padded_rows * row_scale_bytes(), 256); }
  int64_t total_bytes() const {
    return value_bytes() + scale_bytes() + round_up(padded_rows * row_zero_bytes(), 256);
  }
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
