#include "core/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "core/error.h"

namespace lockstep {

std::string_view name_of(Quantization quantization) {
  constexpr std::array<std::string_view, 5> kNames = {"none", "int8", "int4", "fp8", "fp4"};
  return kNames.at(static_cast<size_t>(quantization));
}

std::optional<Quantization> parse_quantization(std::string_view name) {
  for (const auto q :
       {Quantization::None, Quantization::Int8, Quantization::Int4, Quantization::Fp8, Quantization::Fp4}) {
    if (name == name_of(q)) return q;
  }
  return std::nullopt;
}

std::string describe(const QuantFormat& format) {
  if (!format.is_quantized()) return "unquantized";
  return fmt::format("{} in {}, with {} scales{}", name_of(format.element),
                     format.group == 0 ? "whole rows" : fmt::format("groups of {}", format.group),
                     name_of(format.scale_type), format.zero_points ? " and zero points" : "");
}

// Moved into fp16's fields, a value is 2^8 too small. E4M3 has no infinity, and one NaN of each sign.
float fp8_to_float(uint8_t bits) {
  if ((bits & 0x7f) == 0x7f) return NAN;
  return half_to_float(static_cast<uint16_t>((bits & 0x80) << 8 | (bits & 0x7f) << 7)) * 256;
}

void Levels::resize(int64_t new_rows, int64_t new_cols, int64_t new_groups) {
  rows = new_rows;
  cols = new_cols;
  groups = new_groups;
  levels.resize(rows * cols);
  scales.resize(rows * groups);
  zeros.resize(rows * groups);
}

namespace {

constexpr int64_t kHalfChunk = kChunkCols / 2;
using Chunk = std::array<int8_t, kChunkCols>;

// The four bits of each fp4 level, from -12 on.
constexpr auto kFp4Codes = [] {
  std::array<int8_t, 25> codes{};
  for (int code = 15; code >= 0; --code) codes[kFp4Levels[code] + 12] = static_cast<int8_t>(code);
  return codes;
}();

void pack_levels(Quantization element, const int8_t* levels, int64_t cols, uint8_t* values) {
  if (!has_four_bits(element)) {
    std::memcpy(values, levels, cols);
    std::fill(values + cols, values + chunk_count(cols) * kChunkCols, 0);
    return;
  }
  for (int64_t first = 0; first < cols; first += kChunkCols, values += kHalfChunk) {
    Chunk chunk{};
    if (cols - first >= kChunkCols) {
      std::memcpy(chunk.data(), levels + first, kChunkCols);
    } else {
      std::memcpy(chunk.data(), levels + first, cols - first);
    }
    if (element == Quantization::Fp4) {
      for (int8_t& level : chunk) level = static_cast<int8_t>(kFp4Codes[level + 12] - 8);
    }
    for (int64_t j = 0; j < kHalfChunk; ++j)
      values[j] = static_cast<uint8_t>((chunk[j] + 8) | (chunk[j + kHalfChunk] + 8) << 4);
  }
}

}  // namespace

void PackedLevels::pack(const QuantFormat& format, const Levels& from) {
  const int64_t row_bytes = format.value_bytes(from.cols);
  values.resize(from.rows * row_bytes);
  for (int64_t row = 0; row < from.rows; ++row)
    pack_levels(format.element, &from.levels[row * from.cols], from.cols, &values[row * row_bytes]);
  scales.resize(from.scales.size() * size_of(format.scale_type));
  convert(from.scales.data(), DType::F32, scales.data(), format.scale_type, std::ssize(from.scales));
  zeros.resize(format.zero_points ? from.zeros.size() : 0);
  const float units = 1 / format.zero_unit();
  bool exact = true;
  for (size_t i = 0; i < zeros.size(); ++i) {
    zeros[i] = static_cast<int8_t>(from.zeros[i] * units);
    exact &= static_cast<float>(zeros[i]) == from.zeros[i] * units;
  }
  if (!exact) fail("internal error: {} cannot hold the zero points that it is given", describe(format));
}

void unpack_levels(Quantization element, const uint8_t* values, int64_t cols, int8_t* levels) {
  if (!has_four_bits(element)) {
    std::memcpy(levels, values, cols);
    return;
  }
  for (int64_t first = 0; first < cols; first += kChunkCols, values += kHalfChunk) {
    Chunk chunk;
    for (int64_t j = 0; j < kHalfChunk; ++j) {
      chunk[j] = static_cast<int8_t>((values[j] & 15) - 8);
      chunk[j + kHalfChunk] = static_cast<int8_t>((values[j] >> 4) - 8);
    }
    if (element == Quantization::Fp4) {
      for (int8_t& level : chunk) level = kFp4Levels[level + 8];
    }
    if (cols - first >= kChunkCols) {
      std::memcpy(levels + first, chunk.data(), kChunkCols);
    } else {
      std::memcpy(levels + first, chunk.data(), cols - first);
    }
  }
}

}  // namespace lockstep
