// GCC 12 takes the intrinsics' deliberately undefined operands for mistakes.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include "backend/cpu/kernels/prelude.h"

#define LOCKSTEP_PATH avx512_bf16
#define LOCKSTEP_LANES 16
LOCKSTEP_BEGIN_TARGET("avx2,fma,f16c,prfchw,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")

#include "backend/cpu/kernels/vnni.h"

// The primitives are described in path_portable.cpp.
namespace lockstep::cpu::avx512_bf16 {

constexpr bool kBf16Dot = true;

LOCKSTEP_INLINE Halves narrow_bf16(Floats v) { return as<Halves>(_mm512_cvtneps_pbh(v)); }

LOCKSTEP_INLINE Floats dot_bf16(Floats sum, Ints weights, Ints inputs) {
  return _mm512_dpbf16_ps(sum, as<__m512bh>(weights), as<__m512bh>(inputs));
}
LOCKSTEP_INLINE void store_in_pairs(void* words, Halves v, int64_t half) {
  const Words wide = __builtin_convertvector(v, Words);
  _mm512_mask_storeu_epi16(words, 0x55555555U << half, as<__m512i>(wide | wide << 16));
}

}  // namespace lockstep::cpu::avx512_bf16

#include "backend/cpu/kernels/table.h"

LOCKSTEP_END_TARGET

constinit const lockstep::cpu::Kernels lockstep::cpu::kAvx512Bf16Kernels =
    avx512_bf16::kernel_table("avx512-bf16");
