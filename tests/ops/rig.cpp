#include "ops/rig.h"

#include <algorithm>

#include "backend/lone_group.h"
#include "core/error.h"

namespace lockstep::test {
namespace {

constexpr uint8_t kNanByte = 0xFF;  // Repeated, a NaN in every float format.
constexpr int64_t kFarBytes = int64_t{1} << 32;

int64_t far_stride(int64_t count) { return round_up(kFarBytes / std::max<int64_t>(count - 1, 1) + 1, 256); }

}  // namespace

Weights::Weights(Values exact, DType dtype, Quantization quantization)
    : shape{exact.rows, exact.cols, quantization}, values(std::move(exact)) {
  std::vector<float> singles(values.data.begin(), values.data.end());
  if (!is_grouped(quantization)) {
    stored.resize(singles.size() * size_of(dtype));
    convert(singles.data(), DType::F32, stored.data(), dtype, std::ssize(singles));
    return;
  }
  const int64_t groups = group_count(shape.cols);
  stored.resize(shape.rows * groups * group_bytes(quantization));
  scales.resize(shape.rows * groups);
  for (int64_t r = 0; r < shape.rows; ++r) {
    uint8_t* levels = &stored[r * groups * group_bytes(quantization)];
    quantize_row(quantization, &singles[r * shape.cols], shape.cols, levels, &scales[r * groups]);
    dequantize_row(quantization, levels, &scales[r * groups], shape.cols, &singles[r * shape.cols]);
  }
  values.data.assign(singles.begin(), singles.end());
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

PackedMatrix Rig::pack(const Weights& weights) {
  const int64_t bytes = backend_->memory().packed_bytes(weights.shape);
  const PackedMatrix packed{allocate_guarded({nullptr, 1, bytes, bytes, 0, bytes}, Memory::Weights),
                            weights.shape};
  const int64_t rows = weights.shape.rows;
  for (int64_t first = 0; first < rows; first += kPackRows) {
    backend_->memory().pack(packed, {first, std::min(kPackRows, rows - first),
                                     weights.stored.data() + first * std::ssize(weights.stored) / rows,
                                     weights.scales.data() + first * std::ssize(weights.scales) / rows});
  }
  return packed;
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
