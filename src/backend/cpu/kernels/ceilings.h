#pragma once

#include "backend/cpu/kernels/math.h"

namespace lockstep::cpu::LOCKSTEP_PATH {

// Keeps the compiler from dropping the work that made `v`.
LOCKSTEP_INLINE void consume(Words v) { asm volatile("" : : "m"(v)); }

inline void read_memory(const std::byte* data, int64_t bytes, int streams, int64_t prefetch_bytes) {
  constexpr int64_t kStep = 4 * kCacheLine;
  const int64_t length = bytes / streams;
  Words seen = {};
  for (int64_t offset = 0; offset < length; offset += kStep) {
    for (const std::byte* at = data + offset; at < data + bytes; at += length) {
      LOCKSTEP_UNROLL
      for (int64_t i = 0; i < kStep; i += sizeof(Words)) {
        if (i % kCacheLine == 0 && prefetch_bytes > 0) prefetch(at + i, prefetch_bytes);
        seen ^= load<Words>(at + i);
      }
    }
  }
  consume(seen);
}

inline constexpr int kChains = kVectorGroup == 4 ? 16 : 12;  // Enough to hide the latency of two units.

template <bool Bf16>
double spin_on_registers(int64_t rounds) {
  volatile float seed = 0x1.2345p-10F;
  Floats sums[kChains];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = splat(seed);
  const Floats operand = splat(seed);
  for (int64_t round = 0; round < rounds; ++round) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kChains; ++i) {
      if constexpr (Bf16) {
        sums[i] = dot_bf16(sums[i], as<Ints>(operand), as<Ints>(operand));
      } else {
        sums[i] = mul_add(sums[i], operand, operand);
      }
    }
  }
  LOCKSTEP_UNROLL
  for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  consume(as<Words>(sums[0]));
  return static_cast<double>(rounds * kChains * kLanes * (Bf16 ? 4 : 2));
}

// With the product of 4-bit weights, which no path is slower at than that of 8-bit ones.
inline double spin_on_bytes(int64_t rounds) {
  volatile int32_t zero = 0;  // So that no sum overflows.
  Ints sums[kChains];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = zero + Ints{};
  const Ints inputs = zero + Ints{};
  for (int64_t round = 0; round < rounds; ++round) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = dot_int4(sums[i], sums[i], inputs);
  }
  LOCKSTEP_UNROLL
  for (int i = 0; i < kChains; ++i) consume(as<Words>(sums[i]));
  return static_cast<double>(rounds * kChains * kLanes * 8);
}

inline double spin_multiplier(WeightFormat format, int64_t rounds) {
  if (is_integer(format)) return spin_on_bytes(rounds);
  if (format == WeightFormat::BF16) return spin_on_registers<kBf16Dot>(rounds);
  return spin_on_registers<false>(rounds);
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
