#pragma once

#include "backend/cpu/kernels/math.h"

// The products of a tile of rows with a panel, for each format of weights. Each lane of an accumulator is one
// output, summed over its inputs in order.
namespace lockstep::cpu::LOCKSTEP_PATH {

inline constexpr int64_t kPanelWidth = 2 * kLanes;
inline constexpr int64_t kVectorBytes = sizeof(Floats);
inline constexpr uint32_t kHighHalf = 0xffff0000;

inline constexpr Words kLowNibbles = Words{} + 0x0f0f0f0f;

// fp4's levels plus kFp4Offset, once for each 16 bytes of a vector.
alignas(Words) inline constexpr auto kFp4Table = [] {
  std::array<uint8_t, sizeof(Words)> table{};
  for (size_t i = 0; i < table.size(); ++i) table[i] = static_cast<uint8_t>(kFp4Levels[i % 16] + kFp4Offset);
  return table;
}();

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
  if constexpr (Rows == kMaxTileRows) asm volatile("" : "+r"(table));  // As for the mask below.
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
    if constexpr (Rows == kMaxTileRows) asm volatile("" : "+r"(mask));
    add_byte_products<Format>(dots, nibble_levels<Format, Rows>(load<Words>(words) & *mask),
                              nibble_levels<Format, Rows>(load<Words>(words + kVectorBytes) & *mask), inputs,
                              k);
    // As for bf16, a tall tile has no register to spare for the weights or the mask.
    if constexpr (Rows == kMaxTileRows) asm volatile("" : "+r"(words), "+r"(mask));
    add_byte_products<Format>(dots, nibble_levels<Format, Rows>(load<Words>(words) >> 4 & *mask),
                              nibble_levels<Format, Rows>(load<Words>(words + kVectorBytes) >> 4 & *mask),
                              inputs, k + 16);
  }
}

// A header, widened. The zero points include what the stored levels are offset by.
struct GroupFactors {
  Floats scales[2];
  Floats minus_zeros[2];
};

template <WeightFormat Format>
LOCKSTEP_INLINE void widen_header(const QuantFormat& quant, const std::byte* header, GroupFactors& to) {
  LOCKSTEP_UNROLL
  for (int v = 0; v < 2; ++v) {
    if (quant.scale_type == DType::F16) {
      to.scales[v] = widen_f16(load<Halves>(header + v * sizeof(Halves)));
    } else if (quant.scale_type == DType::BF16) {
      to.scales[v] = widen_bf16(load<Halves>(header + v * sizeof(Halves)));
    } else {
      to.scales[v] = load(header + v * kVectorBytes);
    }
    if constexpr (Format == WeightFormat::Fp8) to.scales[v] *= 256;  // See add_fp8_chunk().
  }
  constexpr float kOffset = Format == WeightFormat::Int4 ? 8 : kInt8Offset;
  to.minus_zeros[0] = to.minus_zeros[1] = splat(-kOffset);
  if (Format == WeightFormat::Fp8 || Format == WeightFormat::Fp4 || !quant.zero_points) return;
  // Each byte goes to the top of a 32-bit lane, where it counts 2^24 times too much.
  constexpr Quantization kElement = Format == WeightFormat::Int4 ? Quantization::Int4 : Quantization::Int8;
  constexpr float kUnit = -QuantFormat{kElement}.zero_unit() * 0x1p-24F;
  const auto pairs = as<Words>(widen_bf16(load<Halves>(header + kPanelWidth * size_of(quant.scale_type))));
  const Words tops[2] = {pairs << 8, pairs & 0xff000000U};
  LOCKSTEP_UNROLL
  for (int v = 0; v < 2; ++v)
    to.minus_zeros[v] =
        mul_add(__builtin_convertvector(as<Ints>(tops[v]), Floats), splat(kUnit), splat(-kOffset));
}

// A chunk's own sums fill the registers, so the scaled ones stay in memory.
template <WeightFormat Format, int Rows>
LOCKSTEP_INLINE void add_integer_chunk(float* sums, const std::byte* words, const GroupFactors& factors,
                                       const std::byte* staged) {
  const auto* inputs = reinterpret_cast<const QuantizedInputs*>(staged);
  Ints dots[Rows][2] = {};
  if constexpr (Format == WeightFormat::Fp4) {
    LOCKSTEP_UNROLL
    for (int row = 0; row < Rows; ++row) dots[row][0] = dots[row][1] = splat_word(&inputs[row].fp4_start);
  }
  constexpr int kBytes = chunk_bytes_per_output(Format);
  LOCKSTEP_UNROLL
  for (int k = 0; k < kBytes; k += 4) add_words<Format>(dots, words, inputs, k);
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Floats input_scale = splat(inputs[row].scale);
    LOCKSTEP_UNROLL
    for (int v = 0; v < 2; ++v) {
      if constexpr (Format != WeightFormat::Int8 && kShortInt4Sums) dots[row][v] = add_halves(dots[row][v]);
      Floats dot = __builtin_convertvector(dots[row][v], Floats);
      // Exact, since no term has more than 21 bits.
      if constexpr (Format != WeightFormat::Fp4)
        dot = mul_add(factors.minus_zeros[v], splat(inputs[row].total), dot);
      float* sum = sums + row * kPanelWidth + v * kLanes;
      store(sum, mul_add(dot, factors.scales[v] * input_scale, load(sum)));
    }
  }
}

// A byte's sign, exponent and fraction are moved into fp16's fields, which gives 2^-8 times its value.
template <int Rows>
LOCKSTEP_INLINE void add_fp8_chunk(float* sums, const std::byte* weights, const GroupFactors& factors,
                                   const std::byte* staged) {
  constexpr uint16_t kFields = 0xbf80;
  Floats dots[Rows][2] = {};
  for (int k = 0; k < 16; ++k) {
    const auto pairs = load<Halves>(weights + k * sizeof(Halves));
    add_outer_product(dots, widen_f16(as<Halves>(as<SignedHalves>(pairs << 8) >> 1) & kFields),
                      widen_f16(as<Halves>(as<SignedHalves>(pairs) >> 1) & kFields),
                      reinterpret_cast<const float*>(staged) + k);
  }
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    LOCKSTEP_UNROLL
    for (int v = 0; v < 2; ++v) {
      float* sum = sums + row * kPanelWidth + v * kLanes;
      store(sum, mul_add(dots[row][v], factors.scales[v], load(sum)));
    }
  }
}

// One tile's pass over one block of a panel.
struct TilePass {
  const std::byte* weights;
  const std::byte* inputs;
  int64_t input_stride;  // From chunk to chunk.
  int64_t chunks;
  float* sums;
  bool first;              // The sums count as zero.
  int64_t prefetch_from;   // Bytes past `weights`.
  int64_t prefetch_lines;  // For each chunk.
  const PanelLayout* layout;
  const std::byte* header;  // Of the first chunk's group.
  int64_t left_in_group;    // That group's chunks, from the first on.
};

template <int Rows>
LOCKSTEP_INLINE void store_sums(float* to, const Floats (&sums)[Rows][2]) {
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    store(to + row * kPanelWidth, sums[row][0]);
    store(to + row * kPanelWidth + kLanes, sums[row][1]);
  }
}

template <WeightFormat Format, int Rows>
[[gnu::noinline]] void multiply_tile(const TilePass& pass) {
  constexpr bool kQuantized = has_scales(Format);
  float* const memory = pass.sums;
  Floats sums[Rows][2] = {};
  if (kQuantized && pass.first) store_sums(memory, sums);
  if (!kQuantized && !pass.first) {
    LOCKSTEP_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row][0] = load(memory + row * kPanelWidth);
      sums[row][1] = load(memory + row * kPanelWidth + kLanes);
    }
  }
  const std::byte* weights = pass.weights;
  const std::byte* inputs = pass.inputs;
  int64_t ahead = pass.prefetch_from;
  const std::byte* header = pass.header;
  int64_t left_in_group = pass.left_in_group;
  // Copies, which the loop's barrier does not make it read again.
  const QuantFormat quant = pass.layout->quant;
  const int64_t header_bytes = pass.layout->header_bytes();
  const int64_t group_chunks = pass.layout->group_chunks;
  [[maybe_unused]] GroupFactors factors;
  if constexpr (kQuantized) widen_header<Format>(quant, header, factors);
  for (int64_t left = pass.chunks; left > 0; --left) {
    for (int64_t line = 0; line < pass.prefetch_lines; ++line, ahead += kCacheLine)
      prefetch_to_second_level(pass.weights, ahead);
    if constexpr (kQuantized) {
      if (left_in_group-- == 0) {
        header += header_bytes;
        left_in_group = group_chunks - 1;
        widen_header<Format>(quant, header, factors);
      }
      // Or the compiler would keep the scaled sums and the factors in registers, and spill the chunk's sums.
      asm("" : : "r"(&factors) : "memory");
      if constexpr (is_integer(Format)) {
        add_integer_chunk<Format, Rows>(memory, weights, factors, inputs);
      } else {
        add_fp8_chunk<Rows>(memory, weights, factors, inputs);
      }
    } else {
      add_float_chunk<Format>(sums, weights, inputs);
    }
    weights += kPanelWidth * chunk_bytes_per_output(Format);
    inputs += pass.input_stride;
  }
  if constexpr (!kQuantized) store_sums(memory, sums);
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
