// GCC 12 takes the intrinsics' deliberately undefined operands for mistakes.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include "backend/cpu/kernels/prelude.h"

#define LOCKSTEP_PATH avx512_vnni
#define LOCKSTEP_LANES 16
LOCKSTEP_BEGIN_TARGET("avx2,fma,f16c,prfchw,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

#include "backend/cpu/kernels/vnni.h"

// For Xeons from Cascade Lake to Ice Lake. The primitives are described in path_portable.cpp.
namespace lockstep::cpu::avx512_vnni {

constexpr bool kBf16Dot = false;

using emulated::narrow_bf16;

Floats dot_bf16(Floats sum, Ints weights, Ints inputs);
void store_in_pairs(void* words, Halves v, int64_t half);

}  // namespace lockstep::cpu::avx512_vnni

#include "backend/cpu/kernels/table.h"

LOCKSTEP_END_TARGET

constinit const lockstep::cpu::Kernels lockstep::cpu::kAvx512VnniKernels =
    avx512_vnni::kernel_table("avx512-vnni", "avx512");
