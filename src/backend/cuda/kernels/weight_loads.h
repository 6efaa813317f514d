#pragma once

#include "backend/cuda/kernels/vectors.h"
#include "backend/cuda/kernels/weights.h"

namespace lockstep::cuda {

__device__ __forceinline__ Matrix scales_of(const Weights& w) {
  return {w.scales, w.format.scale_type, w.padded_rows, w.row_groups, w.row_groups};
}

// A group's scale and zero point on their way from memory, as Fetched is for values.
struct GroupHeader {
  uint32_t scale_bits = 0;
  int zero_units = 0;
};

__device__ __forceinline__ GroupHeader fetch_header(const Weights& w, int row, int col) {
  const uint32_t chunk = static_cast<uint32_t>(col) / static_cast<uint32_t>(kChunkCols);
  const auto group = static_cast<int>(chunk * w.group_reciprocal >> Weights::kReciprocalBits);
  const auto* zeros = reinterpret_cast<const int8_t*>(w.zeros);
  return {fetch1(scales_of(w), row, group),
          w.format.zero_points ? zeros[int64_t{row} * w.row_groups + group] : 0};
}

// Eight weights from their bytes. For int4 those hold sixteen, in their low and their high halves. A level is
// placed among the fraction bits of a power of two, which avoids the slow integer conversion. kExact is for
// results that are not rounded to 16 bits afterwards.
template <Quantization kElement, bool kExact>
__device__ __forceinline__ Floats widen_levels(uint2 bytes, bool high_halves, GroupHeader header,
                                               DType scale_type) {
  const float scale = widen(header.scale_bits, scale_type);
  if constexpr (kElement == Quantization::Fp8) return scaled(unpack8<__half>(fp8_to_half8(bytes)), scale);
  constexpr bool kInt8 = kElement == Quantization::Int8;
  // int8 goes to bits 8 to 15 of 2^15, with 128 added. int4 goes to bits 16 to 19 of 2^7, and is stored with
  // 8 added.
  const float origin = (kInt8 ? 0x1p15F + 128 : 0x1p7F + 8) +
                       static_cast<float>(header.zero_units) * QuantFormat{kElement}.zero_unit();
  Floats v;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const uint32_t word = i < 4 ? bytes.x : bytes.y;
    const float placed =
        __uint_as_float(kInt8 ? __byte_perm(word ^ 0x80808080U, 0x47000000U, 0x7404U | (i % 4) << 4)
                              : __byte_perm(word >> (high_halves ? 4 : 0) & 0x0f0f0f0fU, 0x43000000U,
                                            0x7044U | (i % 4) << 8));
    // int4's origin has 12 bits, so its product with a 16-bit scale is exact, and one instruction will do.
    // With an fp32 scale that is off by at most 2^-16 of a level.
    v[i] = kInt8 || kExact ? (placed - origin) * scale : fmaf(placed, scale, -origin * scale);
  }
  return v;
}

// Of kFp8ByRow.
__device__ __forceinline__ float row_scale(const Weights& w, int row) {
  return reinterpret_cast<const float*>(w.scales)[row];
}

// Eight weights of any format, from a multiple of eight within the padded shape.
__device__ __forceinline__ Floats load_weights(const Weights& w, int row, int col) {
  std::byte* values = w.values + row * w.row_bytes;
  if (!w.format.is_quantized()) return load8(Matrix{values, w.dtype, 1, w.padded_cols, 0}, 0, col);
  const auto bytes_at = [&](int offset) { return *reinterpret_cast<const uint2*>(values + offset); };
  const GroupHeader header = fetch_header(w, row, col);
  const DType type = w.format.scale_type;
  switch (w.format.element) {
    case Quantization::Int8:
      return widen_levels<Quantization::Int8, true>(bytes_at(col), false, header, type);
    case Quantization::Int4:
      return widen_levels<Quantization::Int4, true>(bytes_at(col / 32 * 16 + col % 16), col % 32 >= 16,
                                                    header, type);
    default: return widen_levels<Quantization::Fp8, true>(bytes_at(col), false, header, type);
  }
}

}  // namespace lockstep::cuda
