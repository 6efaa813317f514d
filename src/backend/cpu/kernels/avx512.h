#pragma once

#include "backend/cpu/kernels/vector.h"

// The primitives that all AVX-512 paths have. They are described in path_portable.cpp.
namespace lockstep::cpu::LOCKSTEP_PATH {

constexpr int kMaxTileRows = 12;
constexpr int kVectorGroup = 4;

LOCKSTEP_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

LOCKSTEP_INLINE Floats load_few(const float* from, int64_t count) {
  return _mm512_maskz_loadu_ps((1U << count) - 1, from);
}
LOCKSTEP_INLINE void store_few(float* to, Floats v, int64_t count) {
  _mm512_mask_storeu_ps(to, (1U << count) - 1, v);
}
LOCKSTEP_INLINE uint32_t lanes_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }

LOCKSTEP_INLINE Floats widen_f16(Halves v) { return _mm512_cvtph_ps(as<__m256i>(v)); }
LOCKSTEP_INLINE Floats widen_bf16(Halves v) {
  return as<Floats>(as<Words>(_mm512_cvtepu16_epi32(as<__m256i>(v))) << 16);
}
LOCKSTEP_INLINE Halves narrow_f16(Floats v) {
  return as<Halves>(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
LOCKSTEP_INLINE void store_bytes(int8_t* to, Ints v) { store(to, _mm512_cvtepi32_epi8(as<__m512i>(v))); }

LOCKSTEP_INLINE Floats split_exponent(Floats x, Floats& whole) {
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  whole = x - fraction;
  return fraction;
}
LOCKSTEP_INLINE Floats apply_exponent(Floats v, Floats whole) { return _mm512_scalef_ps(v, whole); }

LOCKSTEP_INLINE Longs multiply_low_words(Longs a, Longs b) {
  return as<Longs>(_mm512_mul_epu32(as<__m512i>(a), as<__m512i>(b)));
}

LOCKSTEP_INLINE Words look_up_bytes(Words table, Words indices) {
  return as<Words>(_mm512_shuffle_epi8(as<__m512i>(table), as<__m512i>(indices)));
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
