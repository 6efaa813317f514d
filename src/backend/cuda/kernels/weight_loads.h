#pragma once

#include "backend/cuda/kernels/vectors.h"
#include "backend/cuda/kernels/weights.h"

namespace lockstep::cuda {

// A group's scale and zero point on their way from memory, as Fetched is for values.
struct GroupHeader {
  uint32_t scale_bits = 0;
  int zero_units = 0;
};

__device__ __forceinline__ GroupHeader fetch_header(const Weights& w, int row, int col) {
  const uint32_t chunk = static_cast<uint32_t>(col) / static_cast<uint32_t>(kChunkCols);
  // 32 bits are enough for 64 GB of levels in one matrix.
  const uint32_t index = static_cast<uint32_t>(row) * w.row_groups +
                         static_cast<uint32_t>(chunk * w.group_reciprocal >> Weights::kReciprocalBits);
  return {w.format.scale_type == DType::F32 ? reinterpret_cast<const uint32_t*>(w.scales)[index]
                                            : reinterpret_cast<const uint16_t*>(w.scales)[index],
          w.format.zero_points ? reinterpret_cast<const int8_t*>(w.zeros)[index] : 0};
}

// An integer level is placed among the fraction bits of a power of two, which avoids the slow conversion.
// int8 goes to bits 8 to 15 of 2^15, with 128 added. int4 goes to bits 16 to 19 of 2^7, and is stored with 8
// added.
struct GroupFactors {
  float scale;
  float origin;  // Where that places the zero point.
};

// It chooses between two values, since a branch would keep the GEMV's loads apart.
template <Quantization kElement>
__device__ __forceinline__ GroupFactors widen_header(GroupHeader header, DType scale_type) {
  const float if_half = unpack2<__half>(header.scale_bits).x;
  const float otherwise = __uint_as_float(header.scale_bits << (scale_type == DType::BF16 ? 16 : 0));
  constexpr float kPlacedZero = kElement == Quantization::Int8 ? 0x1p15F + 128 : 0x1p7F + 8;
  return {scale_type == DType::F16 ? if_half : otherwise,
          kPlacedZero + static_cast<float>(header.zero_units) * QuantFormat{kElement}.zero_unit()};
}

// Eight weights from their bytes. For int4 those hold sixteen, in their low and their high halves. kExact is
// for results that are not rounded to 16 bits afterwards.
template <Quantization kElement, bool kExact>
__device__ __forceinline__ Floats widen_levels(uint2 bytes, bool high_halves, GroupFactors factors) {
  const float scale = factors.scale;
  const float origin = factors.origin;
  if constexpr (kElement == Quantization::Fp8) return scaled(unpack8<__half>(fp8_to_half8(bytes)), scale);
  constexpr bool kInt8 = kElement == Quantization::Int8;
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

template <Quantization kElement>
__device__ __forceinline__ Floats load_quantized(const Weights& w, int row, int col) {
  const int offset = kElement == Quantization::Int4 ? col / 32 * 16 + col % 16 : col;
  const uint2 bytes = *reinterpret_cast<const uint2*>(w.values + row * w.row_bytes + offset);
  return widen_levels<kElement, true>(bytes, col % 32 >= 16,
                                      widen_header<kElement>(fetch_header(w, row, col), w.format.scale_type));
}

// Eight weights of any format, from a multiple of eight within the padded shape.
__device__ __forceinline__ Floats load_weights(const Weights& w, int row, int col) {
  switch (w.format.element) {
    case Quantization::Int8: return load_quantized<Quantization::Int8>(w, row, col);
    case Quantization::Int4: return load_quantized<Quantization::Int4>(w, row, col);
    case Quantization::Fp8: return load_quantized<Quantization::Fp8>(w, row, col);
    default: return load8(Matrix{w.values + row * w.row_bytes, w.dtype, 1, w.padded_cols, 0}, 0, col);
  }
}

}  // namespace lockstep::cuda
