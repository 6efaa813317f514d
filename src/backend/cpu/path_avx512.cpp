// GCC 12 takes the intrinsics' deliberately undefined operands for mistakes.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include "backend/cpu/kernels/prelude.h"

#define LOCKSTEP_PATH avx512
#define LOCKSTEP_LANES 16
LOCKSTEP_BEGIN_TARGET("avx2,fma,f16c,prfchw,avx512f,avx512bw,avx512dq,avx512vl")

#include "backend/cpu/kernels/avx512.h"

// For Skylake Xeons. The primitives are described in path_portable.cpp.
namespace lockstep::cpu::avx512 {

constexpr int kMaxIntegerTileRows = 12;
constexpr bool kBf16Dot = false;
constexpr uint8_t kInt8Offset = 0;
constexpr bool kShortInt4Sums = true;

using emulated::narrow_bf16;

Floats dot_bf16(Floats sum, Ints weights, Ints inputs);
void store_in_pairs(void* words, Halves v, int64_t half);

LOCKSTEP_INLINE Ints add_halves(Ints sums) {
  return as<Ints>(_mm512_madd_epi16(as<__m512i>(sums), _mm512_set1_epi16(1)));
}
// Integer sums may be regrouped. The compiler would work out many products first, and spill them.
LOCKSTEP_INLINE Ints added_now(Ints sum) {
  asm volatile("" : "+v"(sum));
  return sum;
}
LOCKSTEP_INLINE Ints dot_int4(Ints sum, Ints weights, Ints inputs) {
  return added_now(as<Ints>(
      _mm512_add_epi16(as<__m512i>(sum), _mm512_maddubs_epi16(as<__m512i>(weights), as<__m512i>(inputs)))));
}
// The weights' signs move to the inputs. Two products of at most 127 * 127 cannot saturate 16 bits.
LOCKSTEP_INLINE Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  const __m512i signed_inputs =
      _mm512_mask_sub_epi8(as<__m512i>(inputs), _mm512_movepi8_mask(as<__m512i>(weights)),
                           _mm512_setzero_si512(), as<__m512i>(inputs));
  return added_now(
      sum + add_halves(as<Ints>(_mm512_maddubs_epi16(_mm512_abs_epi8(as<__m512i>(weights)), signed_inputs))));
}

}  // namespace lockstep::cpu::avx512

#include "backend/cpu/kernels/table.h"

LOCKSTEP_END_TARGET

constinit const lockstep::cpu::Kernels lockstep::cpu::kAvx512Kernels = avx512::kernel_table("avx512");
