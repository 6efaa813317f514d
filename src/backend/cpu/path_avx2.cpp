#include "backend/cpu/kernels/prelude.h"

#define LOCKSTEP_PATH avx2
#define LOCKSTEP_LANES 8
LOCKSTEP_BEGIN_TARGET("avx2,fma,f16c")

#include "backend/cpu/kernels/vector.h"

// The primitives are described in path_portable.cpp.
namespace lockstep::cpu::avx2 {

constexpr int kMaxTileRows = 6;
constexpr int kMaxIntegerTileRows = 6;
constexpr int kVectorGroup = 2;
constexpr bool kBf16Dot = false;
constexpr uint8_t kInt8Offset = 0;
constexpr bool kShortInt4Sums = true;

using emulated::apply_exponent;
using emulated::narrow_bf16;
using emulated::split_exponent;

LOCKSTEP_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

LOCKSTEP_INLINE Floats load_few(const float* from, int64_t count) {
  return _mm256_maskload_ps(from, as<__m256i>(lane_numbers() < static_cast<int32_t>(count)));
}
LOCKSTEP_INLINE void store_few(float* to, Floats v, int64_t count) {
  _mm256_maskstore_ps(to, as<__m256i>(lane_numbers() < static_cast<int32_t>(count)), v);
}
LOCKSTEP_INLINE uint32_t lanes_at_least(Floats a, Floats b) { return _mm256_movemask_ps(as<__m256>(a >= b)); }

LOCKSTEP_INLINE Floats widen_f16(Halves v) { return _mm256_cvtph_ps(as<__m128i>(v)); }
LOCKSTEP_INLINE Floats widen_bf16(Halves v) {
  return as<Floats>(as<Words>(_mm256_cvtepu16_epi32(as<__m128i>(v))) << 16);
}
LOCKSTEP_INLINE Halves narrow_f16(Floats v) {
  return as<Halves>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
LOCKSTEP_INLINE void store_bytes(int8_t* to, Ints v) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(as<__m256i>(v)), _mm256_extracti128_si256(as<__m256i>(v), 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

LOCKSTEP_INLINE Longs multiply_low_words(Longs a, Longs b) {
  return as<Longs>(_mm256_mul_epu32(as<__m256i>(a), as<__m256i>(b)));
}

LOCKSTEP_INLINE Words look_up_bytes(Words table, Words indices) {
  return as<Words>(_mm256_shuffle_epi8(as<__m256i>(table), as<__m256i>(indices)));
}

Floats dot_bf16(Floats sum, Ints weights, Ints inputs);
void store_in_pairs(void* words, Halves v, int64_t half);

LOCKSTEP_INLINE Ints add_halves(Ints sums) {
  return as<Ints>(_mm256_madd_epi16(as<__m256i>(sums), _mm256_set1_epi16(1)));
}
// Integer sums may be regrouped. The compiler would work out many products first, and spill them.
LOCKSTEP_INLINE Ints added_now(Ints sum) {
  asm volatile("" : "+x"(sum));
  return sum;
}
LOCKSTEP_INLINE Ints dot_int4(Ints sum, Ints weights, Ints inputs) {
  return added_now(as<Ints>(
      _mm256_add_epi16(as<__m256i>(sum), _mm256_maddubs_epi16(as<__m256i>(weights), as<__m256i>(inputs)))));
}
// The weights' signs move to the inputs. Two products of at most 127 * 127 cannot saturate 16 bits.
LOCKSTEP_INLINE Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  const __m256i signed_inputs = _mm256_sign_epi8(as<__m256i>(inputs), as<__m256i>(weights));
  return added_now(
      sum + add_halves(as<Ints>(_mm256_maddubs_epi16(_mm256_abs_epi8(as<__m256i>(weights)), signed_inputs))));
}

}  // namespace lockstep::cpu::avx2

#include "backend/cpu/kernels/table.h"

LOCKSTEP_END_TARGET

constinit const lockstep::cpu::Kernels lockstep::cpu::kAvx2Kernels = avx2::kernel_table("avx2");
