#pragma once

#include "backend/cpu/kernels/math.h"

// Each lane of an accumulator is one output, summed over its inputs in order. Tiles, blocks and threads only
// decide when that happens, so they cannot change a bit of it.
namespace lockstep::cpu::LOCKSTEP_PATH {

inline constexpr int64_t kPanelWidth = 2 * kLanes;
inline constexpr int64_t kVectorBytes = sizeof(Floats);
inline constexpr uint32_t kHighHalf = 0xffff0000;
inline constexpr int kMiddleTileRows = std::min(8, kMaxTileRows);

inline int64_t tile_rows_for(int64_t rows) {
  if (rows <= 2) return rows;
  if (rows <= 4) return 4;
  return rows <= kMiddleTileRows ? kMiddleTileRows : kMaxTileRows;
}

LOCKSTEP_INLINE void quantize_inputs(const float* from, int64_t count, int32_t offset, QuantizedInputs& to) {
  constexpr int kVectors = kQuantGroup / kLanes;
  Floats values[kVectors];
  Ints peak = {};  // Compared as integers, so that a NaN wins and reaches the scale.
  LOCKSTEP_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    values[v] = load_up_to(from + v * kLanes, count - v * kLanes);
    const Ints size = as<Ints>(magnitude(values[v]));
    peak = peak > size ? peak : size;
  }
  to.scale = __builtin_bit_cast(float, max_of_lanes(peak)) * (1.0F / 127);
  const Floats inverse = splat(to.scale >= std::numeric_limits<float>::min() ? 1 / to.scale : 0);
  Words total = {};
  LOCKSTEP_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Floats rounder = splat(emulated::kRounder);
    const Words levels = as<Words>(mul_add(values[v], inverse, rounder)) - as<Words>(rounder);
    store_bytes(to.levels + v * kLanes, as<Ints>(levels));
    total += levels;
  }
  to.correction = -offset * static_cast<int16_t>(sum_of_lanes(total));
}

inline void stage_inputs(const GemmJob& job, Range rows) {
  const WeightFormat format = job.layout.format;
  const int64_t bytes = staged_chunk_bytes(format, kBf16Dot);
  const int64_t stride = job.tile_rows * bytes;
  const int64_t cols = job.args.in.cols;
  const int64_t chunks = job.layout.chunks;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* from = floats(job.args.in, row);
    std::byte* to = job.staged + row / job.tile_rows * chunks * stride + row % job.tile_rows * bytes;
    if (format >= WeightFormat::Int8) {
      const int32_t offset = format == WeightFormat::Int8 ? kInt8Offset : 8;
      for (int64_t col = 0; col < cols; col += kQuantGroup, to += stride) {
        quantize_inputs(from + col, cols - col, offset, *reinterpret_cast<QuantizedInputs*>(to));
      }
      continue;
    }
    const bool narrow = kBf16Dot && format == WeightFormat::BF16;
    for (int64_t col = 0; col < cols; col += 16, to += stride) {
      LOCKSTEP_UNROLL
      for (int64_t i = 0; i < 16; i += kLanes) {
        const Floats values = load_up_to(from + col + i, cols - col - i);
        narrow ? store(to + 2 * i, narrow_bf16(values)) : store(to + 4 * i, values);
      }
    }
  }
}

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

// The integer sums fill the registers, so the scaled ones stay in memory.
template <WeightFormat Format, int Rows>
LOCKSTEP_INLINE void add_quantized_chunk(float* sums, const std::byte* weights, const std::byte* staged) {
  const auto* inputs = reinterpret_cast<const QuantizedInputs*>(staged);
  constexpr bool kShortSums = Format == WeightFormat::Int4 && kShortInt4Sums;
  Ints dots[Rows][2];
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    dots[row][0] = dots[row][1] = kShortSums ? Ints{} : splat_word(&inputs[row].correction);
  }
  const std::byte* words = weights + 2 * sizeof(Halves);
  for (int k = 0; k < chunk_bytes_per_output(Format) - 2; k += 4, words += 2 * kVectorBytes) {
    const auto left = load<Words>(words);
    const auto right = load<Words>(words + kVectorBytes);
    if constexpr (Format == WeightFormat::Int8) {
      add_byte_products<Format>(dots, left, right, inputs, k);
    } else {
      constexpr uint32_t kLow = 0x0f0f0f0f;
      add_byte_products<Format>(dots, left & kLow, right & kLow, inputs, k);
      add_byte_products<Format>(dots, left >> 4 & kLow, right >> 4 & kLow, inputs, k + 16);
    }
  }
  const Floats scales[2] = {widen_f16(load<Halves>(weights)),
                            widen_f16(load<Halves>(weights + sizeof(Halves)))};
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Floats input_scale = splat(inputs[row].scale);
    LOCKSTEP_UNROLL
    for (int v = 0; v < 2; ++v) {
      if constexpr (kShortSums) dots[row][v] = add_halves(dots[row][v]) + inputs[row].correction;
      float* sum = sums + row * kPanelWidth + v * kLanes;
      store(sum, mul_add(__builtin_convertvector(dots[row][v], Floats), scales[v] * input_scale, load(sum)));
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
  constexpr bool kQuantized = Format >= WeightFormat::Int8;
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
  for (int64_t left = pass.chunks; left > 0; --left) {
    for (int64_t line = 0; line < pass.prefetch_lines; ++line, ahead += kCacheLine)
      prefetch(pass.weights, ahead);
    if constexpr (kQuantized) {
      add_quantized_chunk<Format, Rows>(memory, weights, inputs);
      asm("" ::: "memory");  // Or the compiler would keep the sums in registers, and spill the integers.
    } else {
      add_float_chunk<Format>(sums, weights, inputs);
    }
    weights += kPanelWidth * chunk_bytes_per_output(Format);
    inputs += pass.input_stride;
  }
  if constexpr (!kQuantized) store_sums(memory, sums);
}

// A tile's rows past `rows` are computed from stale inputs and ignored.
template <WeightFormat Format>
void multiply_rows(const TilePass& pass, int64_t rows) {
  if (rows == 1) return multiply_tile<Format, 1>(pass);
  if (rows == 2) return multiply_tile<Format, 2>(pass);
  if (rows <= 4) return multiply_tile<Format, 4>(pass);
  if (rows <= kMiddleTileRows) return multiply_tile<Format, kMiddleTileRows>(pass);
  multiply_tile<Format, kMaxTileRows>(pass);
}

LOCKSTEP_INLINE Floats activate(Floats x, Activation activation, float cap) {
  switch (activation) {
    case Activation::SoftCap: return soft_cap(x, cap);
    case Activation::GeluTanh: return gelu_tanh(x);
    case Activation::GeluErf: return gelu_erf(x);
    case Activation::Relu: return larger(Floats{}, x);
    default: return silu(x);
  }
}

// Adds the bias to a tile's sums while they are in the first-level cache, activates them and writes them out.
inline void finish_tile(const GemmJob& job, int64_t first_col, Range rows, const float* sums) {
  const LinearArgs& args = job.args;
  const int64_t cols = args.weight.shape.rows - first_col;
  const int64_t stride = args.out.stride;
  Floats bias[2] = {};
  if (args.bias != nullptr) {
    for (int v = 0; v < 2; ++v) bias[v] = load_up_to(args.bias + first_col + v * kLanes, cols - v * kLanes);
  }
  if (is_gate(args.activation)) {
    const bool by_silu = args.activation == Activation::SiluGate;
    float* out = floats(args.out, rows.begin) + first_col / 2;
    for (int64_t row = 0; row < rows.size(); ++row) {
      const Floats left = load(sums + row * kPanelWidth) + bias[0];
      const Floats right = load(sums + row * kPanelWidth + kLanes) + bias[1];
      const Floats gate = even_lanes(left, right);
      store_up_to(out + row * stride, (by_silu ? silu(gate) : gelu_tanh(gate)) * odd_lanes(left, right),
                  cols / 2);
    }
    return;
  }
  const bool soften = job.softplus;
  if (!soften && cols >= kPanelWidth &&
      (args.activation == Activation::None || args.activation_from >= first_col + kPanelWidth)) {
    float* out = floats(args.out, rows.begin) + first_col;
    for (int64_t row = 0; row < rows.size(); ++row, out += stride, sums += kPanelWidth) {
      store(out, load(sums) + bias[0]);
      store(out + kLanes, load(sums + kLanes) + bias[1]);
    }
    return;
  }
  for (int64_t col = 0; col < std::min(cols, kPanelWidth); col += kLanes) {
    float* out = floats(args.out, rows.begin) + first_col + col;
    const auto plain_lanes =
        static_cast<int32_t>(std::clamp(args.activation_from - first_col - col, {}, kLanes));
    const Activation activation = plain_lanes == kLanes ? Activation::None : args.activation;
    for (int64_t row = 0; row < rows.size(); ++row) {
      Floats x = load(sums + row * kPanelWidth + col) + bias[col / kLanes];
      if (soften) x = softplus(x);
      if (activation != Activation::None)
        x = lane_numbers() < plain_lanes ? x : activate(x, activation, args.cap);
      store_up_to(out + row * stride, x, cols - col);
    }
  }
}

// A tile's outputs lie on as many pages as it has rows, which no hardware prefetcher foresees.
LOCKSTEP_INLINE void prefetch_outputs(const LinearArgs& args, int64_t first_col, Range rows) {
  const int64_t columns_per_output = is_gate(args.activation) ? 2 : 1;
  for (int64_t col = 0; col < kPanelWidth; col += columns_per_output * kCacheLine / 4) {
    const float* out = floats(args.out, 0) + ((first_col + col) >> (columns_per_output - 1));
    for (int64_t row = rows.begin; row < rows.end; ++row) prefetch(out, row * args.out.stride * 4);
  }
}

inline void multiply_panel(const GemmJob& job, int64_t panel, Range tiles, float* sums) {
  const PanelLayout& layout = job.layout;
  const int64_t chunk_bytes = layout.chunk_bytes();
  TilePass pass{};
  pass.input_stride = job.tile_rows * staged_chunk_bytes(layout.format, kBf16Dot);
  // The tiles share the fetching of the next block, so that memory is busy for as long as the multipliers
  // are.
  pass.prefetch_lines = job.prefetch_bytes > 0 ? ceil_div(chunk_bytes, kCacheLine * tiles.size()) : 0;
  for (int64_t chunk = 0; chunk < layout.chunks; chunk += job.block_chunks) {
    pass.weights = job.args.weight.data + (panel * layout.chunks + chunk) * chunk_bytes;
    pass.chunks = std::min(job.block_chunks, layout.chunks - chunk);
    pass.first = chunk == 0;
    pass.prefetch_from = job.prefetch_bytes + (tiles.size() > 1 ? pass.chunks * chunk_bytes : 0);
    const bool last = chunk + pass.chunks == layout.chunks;
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const Range rows = {tile * job.tile_rows, std::min((tile + 1) * job.tile_rows, job.args.in.rows)};
      pass.inputs = job.staged + (tile * layout.chunks + chunk) * pass.input_stride;
      pass.sums = pass.first && last ? sums : sums + (tile - tiles.begin) * job.tile_rows * kPanelWidth;
      if (last) prefetch_outputs(job.args, panel * kPanelWidth, rows);
      switch (layout.format) {
        case WeightFormat::F32: multiply_rows<WeightFormat::F32>(pass, rows.size()); break;
        case WeightFormat::F16: multiply_rows<WeightFormat::F16>(pass, rows.size()); break;
        case WeightFormat::BF16: multiply_rows<WeightFormat::BF16>(pass, rows.size()); break;
        case WeightFormat::Int8: multiply_rows<WeightFormat::Int8>(pass, rows.size()); break;
        case WeightFormat::Int4: multiply_rows<WeightFormat::Int4>(pass, rows.size()); break;
      }
      if (last) finish_tile(job, panel * kPanelWidth, rows, pass.sums);
      pass.prefetch_from += pass.chunks * pass.prefetch_lines * kCacheLine;
    }
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
