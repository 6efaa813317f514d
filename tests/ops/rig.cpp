#include "ops/rig.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/lone_group.h"
#include "core/error.h"

namespace lockstep::test {
namespace {

constexpr uint8_t kNanByte = 0xFF;  // Repeated, a NaN in every float format.
constexpr int64_t kFarBytes = int64_t{1} << 32;

int64_t far_stride(int64_t count) { return round_up(kFarBytes / std::max<int64_t>(count - 1, 1) + 1, 256); }

// By the OCP's definition of E4M3, for the bits of a positive number.
double fp8_value(int bits) {
  return bits < 8 ? std::ldexp(bits, -9) : std::ldexp(8 + bits % 8, bits / 8 - 10);
}

// Twice the value of E2M1, likewise.
double fp4_level(int bits) { return bits < 2 ? bits : std::ldexp(2 + bits % 2, bits / 2 - 1); }

// Stores a level near `wanted`, and returns its value.
double store_level(Quantization element, double wanted, uint8_t* row, int64_t col) {
  if (element == Quantization::Fp8) {
    int bits = 0;
    while (bits < 126 && fp8_value(bits) < std::abs(wanted)) ++bits;
    row[col] = static_cast<uint8_t>(bits | (wanted < 0 ? 0x80 : 0));
    return std::copysign(fp8_value(bits), wanted);
  }
  if (element == Quantization::Fp4) {
    int bits = 0;
    while (bits < 7 && fp4_level(bits) + fp4_level(bits + 1) < 2 * std::abs(wanted)) ++bits;
    row[col / 32 * 16 + col % 16] |= (bits | (wanted < 0 ? 8 : 0)) << (col % 32 / 16 * 4);
    return std::copysign(fp4_level(bits), wanted);
  }
  const int most = element == Quantization::Int4 ? 8 : 128;
  const int level = std::clamp(static_cast<int>(std::lround(wanted)), -most, most - 1);
  if (element == Quantization::Int8) row[col] = static_cast<uint8_t>(level);
  if (element == Quantization::Int4) row[col / 32 * 16 + col % 16] |= (level + 8) << (col % 32 / 16 * 4);
  return level;
}

}  // namespace

std::vector<QuantFormat> quantized_formats() {
  using enum Quantization;
  return {{Int8},
          {Int4},
          {Int4, 32, DType::F16, true},
          {Int4, 128, DType::BF16},
          {Int4, 96, DType::F32, true},
          {Int8, 0, DType::BF16, true},
          {Int8, 64, DType::F32, true},
          kFp8ByRow,
          {Fp8, 128, DType::F32},
          {Fp8, 32, DType::BF16},
          kMxfp4,
          {Fp4, 64, DType::F32}};
}

// This follows the description of PackedLevels, and uses none of its code. Scales and zero points differ at
// random from group to group, and are a little too fine, so that the end levels are common.
Weights::Weights(Values exact, DType dtype, QuantFormat format, bool device_rounds)
    : shape{exact.rows, exact.cols, format}, values(std::move(exact)) {
  if (!format.is_quantized() || device_rounds) {
    const std::vector<float> singles(values.data.begin(), values.data.end());
    stored.resize(singles.size() * size_of(dtype));
    convert(singles.data(), DType::F32, stored.data(), dtype, std::ssize(singles));
    return;
  }
  const bool int4 = format.element == Quantization::Int4;
  const bool fp4 = format.element == Quantization::Fp4;
  const int64_t row_bytes = round_up(shape.cols, 32) / (int4 || fp4 ? 2 : 1);
  const int64_t group = format.group == 0 ? shape.cols : format.group;
  const double most = int4 ? 8 : fp4 ? 12 : format.element == Quantization::Int8 ? 128 : 448;
  stored.resize(shape.rows * row_bytes);
  std::vector<float> all_scales;
  for (int64_t r = 0; r < shape.rows; ++r) {
    for (int64_t first = 0; first < shape.cols; first += group) {
      const int64_t end = std::min(shape.cols, first + group);
      double peak = 0x1p-10;
      for (int64_t c = first; c < end; ++c) peak = std::max(peak, std::abs(values(r, c)));
      Random random(std::bit_cast<uint64_t>(values(r, first)));  // So that a row is alike in any matrix.
      const double scale = round_to(format.scale_type, peak / most * random.uniform(0.5, 1));
      all_scales.push_back(static_cast<float>(scale));
      if (format.zero_points) zeros.push_back(static_cast<int8_t>(random.below(256) - 128));
      const double zero = format.zero_points ? zeros.back() / (int4 ? 16.0 : 1.0) : 0;
      for (int64_t c = first; c < end; ++c) {
        const double level =
            store_level(format.element, values(r, c) / scale + zero, &stored[r * row_bytes], c);
        values(r, c) = static_cast<float>((level - zero) * scale);
      }
    }
  }
  scales.resize(all_scales.size() * size_of(format.scale_type));
  convert(all_scales.data(), DType::F32, scales.data(), format.scale_type, std::ssize(all_scales));
}

Rig::Rig(const Target& target, BackendOptions options, Group* group) : backend_(target.make(options)) {
  if (backend_->info().dtype != target.dtype || backend_->info().activation_dtype != target.activations()) {
    throw std::logic_error("the back end reports other dtypes than it was asked for");
  }
  backend_->join(group != nullptr ? *group : lone_group());
}

std::byte* Rig::allocate(int64_t bytes, Memory use) {
  std::byte* data = buffers_.emplace_back(backend_->memory().allocate(bytes, use)).get();
  if (reinterpret_cast<uintptr_t>(data) % 256 != 0)
    throw std::logic_error("a buffer is not 256-byte aligned");
  return data;
}

std::byte* Rig::allocate_guarded(Guarded region, Memory use) {
  region.base = allocate((region.count - 1) * region.stride + region.bytes, use);
  if (use != Memory::Collective) guarded_.push_back(region);  // A sum over ranks takes in whole strides.
  const bool dense = region.stride == region.bytes;
  const std::vector<uint8_t> nans(dense ? region.count * region.bytes : region.bytes, kNanByte);
  for (int64_t i = 0; i < (dense ? 1 : region.count); ++i) {
    backend_->memory().upload(region.base + i * region.stride, nans.data(), std::ssize(nans));
  }
  return region.base;
}

std::byte* Rig::bytes(int64_t count, Memory use) {
  return allocate_guarded({nullptr, 1, count, count, 0, count}, use);
}

Matrix Rig::matrix(DType dtype, int64_t rows, int64_t cols, Layout layout, Memory use) {
  const int64_t element = size_of(dtype);
  const int64_t first = layout == Layout::Unaligned && use != Memory::Collective ? 1 : 0;
  const int64_t width = layout == Layout::Unaligned ? (cols + 2) | 1 : round_up(cols, 16);
  const int64_t stride = layout == Layout::Far ? far_stride(rows) / element : width;
  std::byte* base = allocate_guarded(
      {nullptr, rows, stride * element, width * element, first * element, (first + cols) * element},
      layout == Layout::Far ? Memory::Cache : use);
  return {base + first * element, dtype, rows, cols, stride};
}

CacheView Rig::cache(int64_t entries, int64_t entry_bytes, bool far) {
  if (entry_bytes % 256 != 0) throw std::logic_error("a cache entry is not a multiple of 256 bytes");
  const int64_t stride = far ? far_stride(entries) : entry_bytes + 256;
  return {allocate_guarded({nullptr, entries, stride, entry_bytes + 256, 0, entry_bytes}, Memory::Cache),
          stride};
}

const float* Rig::floats(const Values& values) {
  if (values.data.empty()) return nullptr;
  // Only 16-byte alignment is promised.
  const std::vector<float> singles(values.data.begin(), values.data.end());
  std::byte* data = allocate(std::ssize(singles) * 4 + 16, Memory::Weights) + 16;
  backend_->memory().upload(data, singles.data(), std::ssize(singles) * 4);
  return reinterpret_cast<const float*>(data);
}

void Rig::pack_into(const PackedMatrix& packed, const Weights& weights) {
  const int64_t rows = weights.shape.rows;
  for (int64_t first = 0; first < rows; first += kPackRows) {
    const auto from_first = [&](const auto& all) {
      return all.empty() ? nullptr : all.data() + first * std::ssize(all) / rows;
    };
    backend_->memory().pack(packed, {first, std::min(kPackRows, rows - first), from_first(weights.stored),
                                     from_first(weights.scales), from_first(weights.zeros)});
  }
}

const int32_t* Rig::integers(const std::vector<int32_t>& values) {
  if (values.empty()) return nullptr;
  std::byte* data = allocate(std::ssize(values) * 4, Memory::Weights);
  backend_->memory().upload(data, values.data(), std::ssize(values) * 4);
  return reinterpret_cast<const int32_t*>(data);
}

PackedMatrix Rig::pack(const Weights& weights) {
  const PackedMatrix packed{bytes(backend_->memory().packed_bytes(weights.shape), Memory::Weights),
                            weights.shape, integers(weights.input_order), floats(weights.input_scales)};
  pack_into(packed, weights);
  return packed;
}

ExpertMatrices Rig::pack(const std::vector<Weights>& experts, const Values& biases) {
  const MatrixShape& shape = experts[0].shape;
  const int64_t used = backend_->memory().packed_bytes(shape);
  const int64_t stride = round_up(used, 256) + 256;
  std::vector<int32_t> orders;
  for (const Weights& expert : experts)
    orders.insert(orders.end(), expert.input_order.begin(), expert.input_order.end());
  std::byte* data =
      allocate_guarded({nullptr, std::ssize(experts), stride, stride, 0, used}, Memory::Weights);
  const ExpertMatrices matrices{{data, shape, integers(orders)}, stride, floats(biases)};
  for (int64_t e = 0; e < std::ssize(experts); ++e) {
    if (!experts[e].stored.empty()) pack_into(matrices.matrix_of(e), experts[e]);
  }
  return matrices;
}

void Rig::write(const Matrix& matrix, const Values& values) {
  const std::vector<float> singles(values.data.begin(), values.data.end());
  std::vector<std::byte> row(matrix.cols * size_of(matrix.dtype));
  for (int64_t r = 0; r < values.rows; ++r) {
    convert(&singles[r * values.cols], DType::F32, row.data(), matrix.dtype, matrix.cols);
    backend_->memory().upload(matrix.row(r), row.data(), std::ssize(row));
  }
}

Values Rig::read(const Matrix& matrix) {
  std::vector<float> singles(matrix.rows * matrix.cols);
  std::vector<std::byte> row(matrix.cols * size_of(matrix.dtype));
  for (int64_t r = 0; r < matrix.rows; ++r) {
    backend_->memory().download(row.data(), matrix.row(r), std::ssize(row));
    convert(row.data(), matrix.dtype, &singles[r * matrix.cols], DType::F32, matrix.cols);
  }
  Values values(matrix.rows, matrix.cols);
  values.data.assign(singles.begin(), singles.end());
  return values;
}

bool Rig::wrote_out_of_bounds() {
  std::vector<uint8_t> seen;
  const auto changed = [&](const std::byte* from, int64_t bytes) {
    if (bytes == 0) return false;
    seen.resize(bytes);
    backend_->memory().download(seen.data(), from, bytes);
    return std::ranges::count(seen, kNanByte) != bytes;
  };
  for (const Guarded& region : guarded_) {
    for (int64_t i = 0; i < region.count; ++i) {
      const std::byte* piece = region.base + i * region.stride;
      if (changed(piece, region.used_from) ||
          changed(piece + region.used_to, region.bytes - region.used_to)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace lockstep::test
