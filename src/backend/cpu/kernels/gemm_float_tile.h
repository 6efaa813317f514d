#pragma once

#include "backend/cpu/kernels/gemm_tile.h"

// Tiles for weights in floating point.
namespace lockstep::cpu::LOCKSTEP_PATH {

inline constexpr uint32_t kHighHalf = 0xffff0000;

using SignedHalves = int16_t __attribute__((vector_size(sizeof(Halves))));

template <int Rows>
LOCKSTEP_INLINE void add_outer_product(Floats (&sums)[Rows][2], Floats left, Floats right,
                                       const float* inputs) {
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Floats input = splat(inputs[row * 16]);
    sums[row][0] = mul_add(left, input, sums[row][0]);
    sums[row][1] = mul_add(right, input, sums[row][1]);
  }
}

template <WeightFormat Format, int Rows>
LOCKSTEP_INLINE void add_float_chunk(Floats (&sums)[Rows][2], const std::byte* weights,
                                     const std::byte* staged) {
  const auto* inputs = reinterpret_cast<const float*>(staged);
  for (int k = 0; k < 16; k += 2) {
    if constexpr (Format == WeightFormat::BF16) {
      const auto left = load<Words>(weights + k * kVectorBytes);
      const auto right = load<Words>(weights + (k + 1) * kVectorBytes);
      if constexpr (kBf16Dot) {
        LOCKSTEP_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Ints pair = splat_word(staged + row * 32 + k * 2);
          sums[row][0] = dot_bf16(sums[row][0], as<Ints>(left), pair);
          sums[row][1] = dot_bf16(sums[row][1], as<Ints>(right), pair);
        }
      } else {
        add_outer_product(sums, as<Floats>(left << 16), as<Floats>(right << 16), inputs + k);
        // AVX2 has no register to spare. Keeping the weights or the mask in one would push sums onto the
        // stack, so the compiler is made to load both again.
        const uint32_t* mask = &kHighHalf;
        asm("" : "+r"(weights), "+r"(mask));
        add_outer_product(sums, as<Floats>(load<Words>(weights + k * kVectorBytes) & *mask),
                          as<Floats>(load<Words>(weights + (k + 1) * kVectorBytes) & *mask), inputs + k + 1);
      }
    } else {
      LOCKSTEP_UNROLL
      for (int j = 0; j < 2; ++j) {
        if constexpr (Format == WeightFormat::F16) {
          const std::byte* at = weights + (k + j) * kVectorBytes;
          add_outer_product(sums, widen_f16(load<Halves>(at)), widen_f16(load<Halves>(at + sizeof(Halves))),
                            inputs + k + j);
        } else {
          const std::byte* at = weights + (k + j) * 2 * kVectorBytes;
          add_outer_product(sums, load(at), load(at + kVectorBytes), inputs + k + j);
        }
      }
    }
  }
}

template <WeightFormat Format, int Rows>
[[gnu::noinline]] void multiply_float_tile(const TilePass& pass) {
  Floats sums[Rows][2] = {};
  if (!pass.first) load_sums(pass.sums, sums);
  for (ChunkCursor<Format> chunk(pass); !chunk.done(); chunk.next()) {
    chunk.fetch_ahead();
    add_float_chunk<Format>(sums, chunk.weights(), chunk.inputs());
  }
  store_sums(pass.sums, sums);
}

// A chunk's own sums fill the registers, so the scaled ones stay in memory.
template <int Rows>
[[gnu::noinline]] void multiply_fp8_tile(const TilePass& pass) {
  constexpr uint16_t kFields = 0xbf80;
  float* const sums = pass.sums;
  const DType scale_type = pass.layout->quant.scale_type;
  if (pass.first) std::fill_n(sums, Rows * kPanelWidth, 0.0F);
  for (ChunkCursor<WeightFormat::Fp8> chunk(pass); !chunk.done(); chunk.next()) {
    chunk.fetch_ahead();
    Floats dots[Rows][2] = {};
    for (int k = 0; k < 16; ++k) {
      // A byte's sign, exponent and fraction are moved into fp16's fields, which gives 2^-8 times its value.
      const auto pairs = load<Halves>(chunk.weights() + k * sizeof(Halves));
      add_outer_product(dots, widen_f16(as<Halves>(as<SignedHalves>(pairs << 8) >> 1) & kFields),
                        widen_f16(as<Halves>(as<SignedHalves>(pairs) >> 1) & kFields),
                        reinterpret_cast<const float*>(chunk.inputs()) + k);
    }
    forget_memory();
    LOCKSTEP_UNROLL
    for (int v = 0; v < 2; ++v) {
      const Floats scales = widen_scales(scale_type, chunk.header(), v) * 256;
      LOCKSTEP_UNROLL
      for (int row = 0; row < Rows; ++row) {
        float* sum = sums + row * kPanelWidth + v * kLanes;
        store(sum, mul_add(dots[row][v], scales, load(sum)));
      }
    }
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
