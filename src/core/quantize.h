#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/units.h"

// The one description of quantized weights, whoever made them: weight = (level - zero point) * scale.
namespace lockstep {

// The type of a level, and the value of --quantize that asks for it. Fp8 is E4M3. Fp4, which only checkpoints
// bring, is twice E2M1: the integers in kFp4Levels.
enum class Quantization { None, Int8, Int4, Fp8, Fp4 };

// By a value's four bits.
inline constexpr std::array<int8_t, 16> kFp4Levels = {0, 1,  2,  3,  4,  6,  8,  12,
                                                      0, -1, -2, -3, -4, -6, -8, -12};

constexpr bool has_four_bits(Quantization element) {
  return element == Quantization::Int4 || element == Quantization::Fp4;
}

// "none", "int8", "int4", "fp8" or "fp4".
std::string_view name_of(Quantization quantization);
std::optional<Quantization> parse_quantization(std::string_view name);

// Kernels take this many inputs at a time, so they all share a scale.
inline constexpr int64_t kChunkCols = 32;

constexpr int64_t chunk_count(int64_t cols) { return ceil_div(cols, kChunkCols); }

struct QuantFormat {
  Quantization element = Quantization::None;
  // How many consecutive inputs of a row share a scale: a multiple of kChunkCols, or 0 for all of them.
  int64_t group = kChunkCols;
  DType scale_type = DType::F16;
  bool zero_points = false;  // One beside each scale; otherwise all are 0. Never with Fp8 or Fp4.

  auto operator<=>(const QuantFormat&) const = default;

  constexpr bool is_quantized() const { return element != Quantization::None; }
  constexpr int64_t groups(int64_t cols) const { return group == 0 ? 1 : ceil_div(cols, group); }
  constexpr int64_t chunk_bytes() const { return has_four_bits(element) ? kChunkCols / 2 : kChunkCols; }
  constexpr int64_t value_bytes(int64_t cols) const { return chunk_count(cols) * chunk_bytes(); }
  constexpr int64_t group_header_bytes() const { return size_of(scale_type) + (zero_points ? 1 : 0); }
  constexpr int64_t row_bytes(int64_t cols) const {
    return value_bytes(cols) + groups(cols) * group_header_bytes();
  }
  // A zero point is stored as a signed byte that counts these. int4's may thus lie between two levels.
  constexpr float zero_unit() const { return element == Quantization::Int4 ? 1.0F / 16 : 1.0F; }
};

// What --quantize fp8 makes. A GPU multiplies by this one format in FP8, and widens every other.
inline constexpr QuantFormat kFp8ByRow{Quantization::Fp8, 0, DType::F32};

// MXFP4. Its scales are powers of two, all of which bf16 holds.
inline constexpr QuantFormat kMxfp4{Quantization::Fp4, kChunkCols, DType::BF16};

// Such as "int4 in groups of 128, with fp16 scales and zero points".
std::string describe(const QuantFormat& format);

float fp8_to_float(uint8_t bits);

// Quantized rows in a form that is easy to cut and join: a byte for each weight, and floats for each group.
struct Levels {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t groups = 0;
  std::vector<int8_t> levels;  // [rows, cols]: -8 to 7 for int4, and a value's bits for fp8.
  std::vector<float> scales;   // [rows, groups]
  std::vector<float> zeros;    // [rows, groups], in levels.

  // Keeps its memory, and leaves the contents unspecified.
  void resize(int64_t new_rows, int64_t new_cols, int64_t new_groups);
  float weight(Quantization element, int64_t row, int64_t col, int64_t group) const {
    const int8_t level = levels[row * cols + col];
    const float value = element == Quantization::Fp8 ? fp8_to_float(level) : static_cast<float>(level);
    return (value - zeros[row * groups + group]) * scales[row * groups + group];
  }
};

// The same rows as shards hold them, and as a back end is given them. Each array is dense.
struct PackedLevels {
  // Whole chunks, the last padded with level 0. int8 and fp8 have a byte for each weight. In int4, byte j of
  // a chunk holds 8 + the level of column j in its low half, and that of column j + 16 in its high half.
  // fp4 is laid out likewise, with each value's own four bits.
  std::vector<uint8_t> values;
  std::vector<uint8_t> scales;  // Of the format's scale_type.
  std::vector<int8_t> zeros;    // In its zero_unit(). Empty if it has none.

  // The format must be able to hold the scales and zero points exactly.
  void pack(const QuantFormat& format, const Levels& from);
};

// One row of PackedLevels::values, from the start of a chunk.
void unpack_levels(Quantization element, const uint8_t* values, int64_t cols, int8_t* levels);

}  // namespace lockstep
