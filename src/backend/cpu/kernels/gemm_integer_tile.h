#pragma once

#include "backend/cpu/kernels/gemm_tile.h"

// Tiles for integer weights. A chunk's products are summed exactly, in integers. That sum is then scaled, and
// added to the output's in fp32.
namespace lockstep::cpu::LOCKSTEP_PATH {

inline constexpr Words kLowNibbles = Words{} + 0x0f0f0f0f;

// fp4's levels plus kFp4Offset, once for each 16 bytes of a vector.
alignas(Words) inline constexpr auto kFp4Table = [] {
  std::array<uint8_t, sizeof(Words)> table{};
  for (size_t i = 0; i < table.size(); ++i) table[i] = static_cast<uint8_t>(kFp4Levels[i % 16] + kFp4Offset);
  return table;
}();

template <WeightFormat Format, int Rows>
LOCKSTEP_INLINE void add_byte_products(Ints (&dots)[Rows][2], Words left, Words right,
                                       const QuantizedInputs* inputs, int first) {
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Ints quad = splat_word(inputs[row].levels + first);
    if constexpr (Format == WeightFormat::Int8) {
      dots[row][0] = dot_int8(dots[row][0], as<Ints>(left), quad);
      dots[row][1] = dot_int8(dots[row][1], as<Ints>(right), quad);
    } else {
      dots[row][0] = dot_int4(dots[row][0], as<Ints>(left), quad);
      dots[row][1] = dot_int4(dots[row][1], as<Ints>(right), quad);
    }
  }
}

// Unsigned levels, from a byte for each weight's four bits.
template <WeightFormat Format, int Rows>
LOCKSTEP_INLINE Words nibble_levels(Words nibbles) {
  if constexpr (Format == WeightFormat::Int4) return nibbles;
  const uint8_t* table = kFp4Table.data();
  if constexpr (Rows == kMaxIntegerTileRows) asm volatile("" : "+r"(table));  // As for the mask below.
  return look_up_bytes(load<Words>(table), nibbles);
}

// The products of bytes k to k + 3 of each output's chunk.
template <WeightFormat Format, int Rows>
LOCKSTEP_INLINE void add_words(Ints (&dots)[Rows][2], const std::byte* chunk, const QuantizedInputs* inputs,
                               int k) {
  const std::byte* words = chunk + k / 2 * kVectorBytes;
  if constexpr (Format == WeightFormat::Int8) {
    add_byte_products<Format>(dots, load<Words>(words), load<Words>(words + kVectorBytes), inputs, k);
  } else {
    const Words* mask = &kLowNibbles;
    if constexpr (Rows == kMaxIntegerTileRows) asm volatile("" : "+r"(mask));
    add_byte_products<Format>(dots, nibble_levels<Format, Rows>(load<Words>(words) & *mask),
                              nibble_levels<Format, Rows>(load<Words>(words + kVectorBytes) & *mask), inputs,
                              k);
    // A tall tile has no register to spare for the weights or the mask.
    if constexpr (Rows == kMaxIntegerTileRows) asm volatile("" : "+r"(words), "+r"(mask));
    add_byte_products<Format>(dots, nibble_levels<Format, Rows>(load<Words>(words) >> 4 & *mask),
                              nibble_levels<Format, Rows>(load<Words>(words + kVectorBytes) >> 4 & *mask),
                              inputs, k + 16);
  }
}

// The negated zero points of a header's outputs `vector` * kLanes and on, with what the stored levels are
// offset by.
template <WeightFormat Format>
LOCKSTEP_INLINE Floats widen_minus_zeros(const std::byte* zeros, int vector) {
  // Each byte goes to the top of a 32-bit lane, where it counts 2^24 times too much.
  constexpr Quantization kElement = Format == WeightFormat::Int4 ? Quantization::Int4 : Quantization::Int8;
  constexpr float kUnit = -QuantFormat{kElement}.zero_unit() * 0x1p-24F;
  const auto pairs = as<Words>(widen_bf16(load<Halves>(zeros)));
  const Words tops = vector == 0 ? pairs << 8 : pairs & 0xff000000U;
  return mul_add(__builtin_convertvector(as<Ints>(tops), Floats), splat(kUnit),
                 splat(-static_cast<float>(level_offset(Format, kInt8Offset))));
}

template <WeightFormat Format, bool ZeroPoints, int Rows>
[[gnu::noinline]] void multiply_integer_tile(const TilePass& pass) {
  // A chunk's own sums take a register each. The scaled ones stay in memory unless there is room for both.
  constexpr bool kInRegisters = 2 * Rows <= kMaxTileRows;
  float* const memory = pass.sums;
  const DType scale_type = pass.layout->quant.scale_type;
  const int64_t zeros_from = kPanelWidth * size_of(scale_type);
  Floats sums[Rows][2] = {};
  if (kInRegisters && !pass.first) load_sums(memory, sums);
  if (!kInRegisters && pass.first) store_sums(memory, sums);
  for (ChunkCursor<Format> chunk(pass); !chunk.done(); chunk.next()) {
    chunk.fetch_ahead();
    const auto* inputs = reinterpret_cast<const QuantizedInputs*>(chunk.inputs());
    Ints dots[Rows][2] = {};
    if constexpr (!ZeroPoints && level_offset(Format, kInt8Offset) != 0) {
      LOCKSTEP_UNROLL
      for (int row = 0; row < Rows; ++row) dots[row][0] = dots[row][1] = splat_word(&inputs[row].start);
    }
    constexpr int kBytes = chunk_bytes_per_output(Format);
    LOCKSTEP_UNROLL
    for (int k = 0; k < kBytes; k += 4) add_words<Format>(dots, chunk.weights(), inputs, k);
    LOCKSTEP_UNROLL
    for (int v = 0; v < 2; ++v) {
      forget_memory();
      const Floats scales = widen_scales(scale_type, chunk.header(), v);
      const Floats minus_zeros =
          ZeroPoints ? widen_minus_zeros<Format>(chunk.header() + zeros_from, v) : Floats{};
      LOCKSTEP_UNROLL
      for (int row = 0; row < Rows; ++row) {
        if constexpr (Format != WeightFormat::Int8 && kShortInt4Sums) dots[row][v] = add_halves(dots[row][v]);
        Floats dot = __builtin_convertvector(dots[row][v], Floats);
        // Exact, since no term has more than 21 bits.
        if constexpr (ZeroPoints) dot = mul_add(minus_zeros, splat(inputs[row].total), dot);
        const Floats scale = scales * splat(inputs[row].scale);
        if constexpr (kInRegisters) {
          sums[row][v] = mul_add(dot, scale, sums[row][v]);
        } else {
          float* sum = memory + row * kPanelWidth + v * kLanes;
          store(sum, mul_add(dot, scale, load(sum)));
        }
      }
    }
  }
  if constexpr (kInRegisters) store_sums(memory, sums);
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
