#pragma once

#include "backend/cpu/kernels/avx512.h"

// The integer primitives of the paths with VNNI. They are described in path_portable.cpp.
namespace lockstep::cpu::LOCKSTEP_PATH {

// A chunk takes so few instructions that moving its scaled sums to and from memory would show.
constexpr int kMaxIntegerTileRows = kMaxTileRows / 2;
constexpr uint8_t kInt8Offset = 128;
constexpr bool kShortInt4Sums = false;

LOCKSTEP_INLINE Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  return as<Ints>(_mm512_dpbusd_epi32(as<__m512i>(sum), as<__m512i>(weights), as<__m512i>(inputs)));
}
LOCKSTEP_INLINE Ints dot_int4(Ints sum, Ints weights, Ints inputs) { return dot_int8(sum, weights, inputs); }
Ints add_halves(Ints sums);

}  // namespace lockstep::cpu::LOCKSTEP_PATH
