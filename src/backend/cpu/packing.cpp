#include "backend/cpu/packing.h"

#include <bit>
#include <cstring>

#include "core/philox.h"

namespace lockstep::cpu {
namespace {

WeightFormat format_of(DType dtype, Quantization quantization) {
  switch (quantization) {
    case Quantization::Int8: return WeightFormat::Int8;
    case Quantization::Int4: return WeightFormat::Int4;
    case Quantization::Fp8: return WeightFormat::Fp8;
    case Quantization::Fp4: return WeightFormat::Fp4;
    case Quantization::None: break;
  }
  if (dtype == DType::F32) return WeightFormat::F32;
  return dtype == DType::F16 ? WeightFormat::F16 : WeightFormat::BF16;
}

template <class Word>
Word read(const std::byte* from) {
  Word word;
  std::memcpy(&word, from, sizeof word);
  return word;
}

// Rows in host memory. Past their ends, and below the last, they read as zeros.
struct Source {
  const std::byte* data;
  int64_t rows;
  int64_t row_bytes;

  Source from_row(int64_t first) const { return {data + first * row_bytes, rows - first, row_bytes}; }
};

// Writes `Count` words of each row, from the one at `offset` bytes, as [word][width].
template <class Word, int Count>
void transpose(const Source& source, int64_t offset, Word flip, int64_t width, std::byte* target) {
  auto* to = reinterpret_cast<Word*>(target);
  const int64_t bytes = source.row_bytes - offset;
  for (int64_t row = 0; row < width; ++row) {
    std::byte padded[Count * sizeof(Word)];
    const std::byte* from = padded;
    if (row < source.rows && bytes >= sizeof padded) {
      from = source.data + row * source.row_bytes + offset;
    } else {
      std::memset(padded, 0, sizeof padded);
      if (row < source.rows) std::memcpy(padded, source.data + row * source.row_bytes + offset, bytes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < Count; ++i) to[i * width + row] = read<Word>(from + i * sizeof(Word)) ^ flip;
  }
}

// Writes `count` bytes of each row, from the one at `offset`, as [byte][width] in the order of byte_place().
void transpose_bytes(const Source& source, int64_t offset, int64_t count, int64_t width, std::byte* to) {
  for (int64_t row = 0; row < width; ++row) {
    std::byte* const target = to + byte_place(row, width);
    for (int64_t i = 0; i < count; ++i)
      target[i * width] = row < source.rows ? source.data[row * source.row_bytes + offset + i] : std::byte{0};
  }
}

void pack_headers(const PanelLayout& layout, const Source& scales, const Source& zeros, std::byte* to) {
  const int64_t scale_bytes = size_of(layout.quant.scale_type);
  for (int64_t group = 0; group < layout.groups; ++group, to += layout.header_bytes()) {
    if (scale_bytes == 2) transpose<uint16_t, 1>(scales, group * 2, 0, layout.width, to);
    if (scale_bytes == 4) transpose<uint32_t, 1>(scales, group * 4, 0, layout.width, to);
    if (layout.quant.zero_points)
      transpose_bytes(zeros, group, 1, layout.width, to + layout.width * scale_bytes);
  }
}

void pack_chunks(const PanelLayout& layout, const Source& values, std::byte* to) {
  const int64_t width = layout.width;
  for (int64_t chunk = 0; chunk < layout.chunks; ++chunk, to += layout.chunk_bytes()) {
    switch (layout.format) {
      case WeightFormat::F32: transpose<uint32_t, 16>(values, chunk * 64, 0, width, to); break;
      case WeightFormat::F16: transpose<uint16_t, 16>(values, chunk * 32, 0, width, to); break;
      case WeightFormat::BF16: transpose<uint32_t, 8>(values, chunk * 32, 0, width, to); break;
      case WeightFormat::Fp8: transpose_bytes(values, chunk * 16, 16, width, to); break;
      case WeightFormat::Int8:
        transpose<uint32_t, 8>(values, chunk * 32, layout.int8_offset * 0x01010101U, width, to);
        break;
      case WeightFormat::Int4:
      case WeightFormat::Fp4: transpose<uint32_t, 4>(values, chunk * 16, 0, width, to); break;
    }
  }
}

// Before its zero point and scale. `chunk` holds it as column `k` of output `lane`.
float level_at(const PanelLayout& layout, const std::byte* chunk, int64_t lane, int64_t k) {
  const int64_t width = layout.width;
  if (layout.format == WeightFormat::Fp8)
    return fp8_to_float(read<uint8_t>(chunk + k * width + byte_place(lane, width)));
  const auto byte_at = [&](int64_t j) { return read<uint8_t>(chunk + (j / 4 * width + lane) * 4 + j % 4); };
  if (layout.format == WeightFormat::Int8) return static_cast<int8_t>(byte_at(k) - layout.int8_offset);
  const int bits = byte_at(k % 16) >> (k / 16 * 4) & 15;
  return static_cast<float>(layout.format == WeightFormat::Fp4 ? kFp4Levels[bits] : bits - 8);
}

void unpack_quantized(const PanelLayout& layout, const std::byte* panel, int64_t lane, int64_t cols,
                      float* out) {
  const QuantFormat& quant = layout.quant;
  const int64_t scale_bytes = size_of(quant.scale_type);
  const int64_t step = chunk_cols(layout.format);
  for (int64_t chunk = 0; chunk < layout.chunks; ++chunk) {
    const std::byte* header = panel + chunk / layout.group_chunks * layout.header_bytes();
    float scale = 0;
    convert(header + lane * scale_bytes, quant.scale_type, &scale, DType::F32, 1);
    const std::byte* zeros = header + layout.width * scale_bytes;
    const float zero =
        quant.zero_points ? read<int8_t>(zeros + byte_place(lane, layout.width)) * quant.zero_unit() : 0;
    const std::byte* values = panel + layout.all_header_bytes() + chunk * layout.chunk_bytes();
    for (int64_t k = 0; k < std::min(step, cols - chunk * step); ++k)
      out[chunk * step + k] = (level_at(layout, values, lane, k) - zero) * scale;
  }
}

// The largest magnitude among random_weights(), for a format with scales.
float largest_random_level(WeightFormat format) {
  if (format == WeightFormat::Fp4) return 12;
  return format == WeightFormat::Int8 ? 127 : format == WeightFormat::Int4 ? 7 : 16;
}

// Random weights in a format's own encoding, without scales.
std::vector<std::byte> random_weights(const PanelLayout& layout, uint64_t seed, float bound, int64_t bytes) {
  std::vector<std::byte> pool(bytes);
  const bool quantized = has_scales(layout.format);
  const DType dtype = layout.format == WeightFormat::F32   ? DType::F32
                      : layout.format == WeightFormat::F16 ? DType::F16
                                                           : DType::BF16;
  const int64_t size = quantized ? 1 : size_of(dtype);
  PhiloxWords bits{};
  for (uint32_t i = 0; i < bytes / size; ++i) {
    if (i % 4 == 0) bits = philox(seed, {{i, 0, 0, 0}});
    const uint32_t word = bits.word[i % 4];
    if (layout.format == WeightFormat::Int8) {
      pool[i] = static_cast<std::byte>(word % 255 - 127 + layout.int8_offset);
    } else if (layout.format == WeightFormat::Int4) {
      pool[i] = static_cast<std::byte>((word % 15 + 1) | ((word >> 16) % 15 + 1) << 4);
    } else if (layout.format == WeightFormat::Fp4) {
      pool[i] = static_cast<std::byte>(word);
    } else if (layout.format == WeightFormat::Fp8) {
      // Whole numbers up to 16, which E4M3 holds exactly, by the reverse of fp8_to_float().
      const uint16_t half = float_to_half(static_cast<float>(word % 17) / 256);
      pool[i] = static_cast<std::byte>(half >> 7 | (word >> 16 & 0x80));
    } else {
      const float value = (2 * unit_interval(word) - 1) * bound;
      convert(&value, DType::F32, &pool[i * size], dtype, 1);
    }
  }
  return pool;
}

}  // namespace

PanelLayout panel_layout(const Kernels& kernels, DType dtype, const MatrixShape& shape) {
  const QuantFormat& quant = shape.format;
  const WeightFormat format = format_of(dtype, quant.element);
  const int64_t chunks = ceil_div(shape.cols, chunk_cols(format));
  return {.format = format,
          .width = kernels.panel_width,
          .panels = ceil_div(shape.rows, kernels.panel_width),
          .chunks = chunks,
          .int8_offset = kernels.int8_offset,
          .quant = quant,
          .groups = has_scales(format) ? quant.groups(shape.cols) : 0,
          .group_chunks = quant.group == 0 ? chunks : quant.group / chunk_cols(format)};
}

void pack_rows(ThreadPool& pool, const PanelLayout& layout, const PackedMatrix& matrix,
               const HostRows& rows) {
  const auto source = [&](const void* data, int64_t row_bytes) {
    return Source{static_cast<const std::byte*>(data), rows.rows, data == nullptr ? 0 : row_bytes};
  };
  const int64_t cols = matrix.shape.cols;
  const Source values =
      source(rows.values, has_scales(layout.format) ? layout.quant.value_bytes(cols)
                                                    : cols * (layout.format == WeightFormat::F32 ? 4 : 2));
  const Source scales = source(rows.scales, layout.groups * size_of(layout.quant.scale_type));
  const Source zeros = source(rows.zeros, layout.groups);
  pool.for_each(ceil_div(rows.rows, layout.width), rows.rows * values.row_bytes, [&](int64_t panel, int) {
    const int64_t first = panel * layout.width;
    std::byte* to = matrix.data + (rows.first_row / layout.width + panel) * layout.panel_bytes();
    pack_headers(layout, scales.from_row(first), zeros.from_row(first), to);
    pack_chunks(layout, values.from_row(first), to + layout.all_header_bytes());
  });
}

void unpack_row(const PanelLayout& layout, const PackedMatrix& matrix, int64_t row, float* out) {
  const std::byte* panel = matrix.data + row / layout.width * layout.panel_bytes();
  const int64_t width = layout.width;
  const int64_t lane = row % width;
  const int64_t cols = matrix.shape.cols;
  switch (layout.format) {
    case WeightFormat::F32:
      for (int64_t k = 0; k < cols; ++k) out[k] = read<float>(panel + (k * width + lane) * 4);
      break;
    case WeightFormat::F16:
      for (int64_t k = 0; k < cols; ++k)
        out[k] = half_to_float(read<uint16_t>(panel + (k * width + lane) * 2));
      break;
    case WeightFormat::BF16:
      for (int64_t k = 0; k < cols; ++k) {
        const uint32_t bits = read<uint16_t>(panel + (k / 2 * width + lane) * 4 + k % 2 * 2);
        out[k] = std::bit_cast<float>(bits << 16);
      }
      break;
    default: unpack_quantized(layout, panel, lane, cols, out);
  }
}

// Each chunk is a copy of a random stretch of a small pool, which runs at the speed of memory.
void fill_panels(ThreadPool& pool, const PanelLayout& layout, std::byte* data, uint64_t seed, float bound) {
  constexpr int64_t kStarts = 8192;
  const int64_t chunk_bytes = layout.chunk_bytes();
  const std::vector<std::byte> weights = random_weights(layout, seed, bound, 4 * kStarts + chunk_bytes);
  std::vector<std::byte> header(layout.header_bytes());  // Its zero points are 0.
  const std::vector<float> scales(layout.width, bound / largest_random_level(layout.format));
  convert(scales.data(), DType::F32, header.data(), layout.quant.scale_type, layout.width);
  pool.for_ranges(layout.panels, layout.bytes(), [&](Range panels, int) {
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      std::byte* to = data + panel * layout.panel_bytes();
      for (int64_t group = 0; group < layout.groups; ++group)
        std::ranges::copy(header, to + group * header.size());
      to += layout.all_header_bytes();
      for (int64_t chunk = panel * layout.chunks; chunk < (panel + 1) * layout.chunks;
           ++chunk, to += chunk_bytes) {
        const uint32_t start = philox(seed, {{static_cast<uint32_t>(chunk), 1, 0, 0}}).word[0] % kStarts;
        std::memcpy(to, &weights[4 * start], chunk_bytes);
      }
    }
  });
}

}  // namespace lockstep::cpu
