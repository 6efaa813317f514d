#include "checkpoint/tensor.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "checkpoint/folder.h"
#include "checkpoint/views.h"
#include "core/error.h"
#include "core/file.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 48;
constexpr int64_t kStagingBytes = 256 << 10;  // Stays in the cache between reading and converting.

class FileBytes final : public Bytes {
 public:
  explicit FileBytes(const std::filesystem::path& path) : file_(File::open_for_reading(path)) {}

  int64_t size() const override { return file_.size(); }
  void read(int64_t offset, void* data, int64_t bytes) const override { file_.read_at(offset, data, bytes); }

 private:
  File file_;
};

class MemoryBytes final : public Bytes {
 public:
  explicit MemoryBytes(std::string content) : content_(std::move(content)) {}

  int64_t size() const override { return std::ssize(content_); }
  void read(int64_t offset, void* data, int64_t bytes) const override {
    if (offset < 0 || bytes > size() - offset) fail("internal error: read past the end of a buffer");
    content_.copy(static_cast<char*>(data), bytes, offset);
  }

 private:
  std::string content_;
};

class StoredTensor final : public Tensor {
 public:
  StoredTensor(Description description, BytesPtr bytes, int64_t offset, int64_t row_stride,
               int64_t col_stride)
      : Tensor(std::move(description)),
        bytes_(std::move(bytes)),
        offset_(offset),
        row_stride_(row_stride),
        col_stride_(col_stride) {}

  void read(const Block& block, const Matrix& out) const override {
    if (out.rows == 0 || out.cols == 0) return;
    if (out.dtype == dtype()) return read_unconverted(block, out);
    const int64_t row_bytes = out.cols * size_of(dtype());
    const int64_t step = std::clamp<int64_t>(kStagingBytes / row_bytes, 1, out.rows);
    const auto staging = std::make_unique_for_overwrite<std::byte[]>(step * row_bytes);
    for (int64_t row = 0; row < out.rows; row += step) {
      const Matrix stored = host_matrix(staging.get(), dtype(), std::min(step, out.rows - row), out.cols);
      read_unconverted({{block.rows.begin + row, block.rows.begin + row + stored.rows}, block.cols}, stored);
      convert_matrix(stored, out.row_range(row, stored.rows), origin());
    }
  }

  TensorPtr expert(int64_t index) const override {
    if (col_stride_ != 1) return Tensor::expert(index);
    return stored_tensor(describe_expert(index), bytes_, offset_ + index * row_stride_ * size_of(dtype()));
  }

 private:
  void read_unconverted(const Block& block, const Matrix& out) const {
    const int64_t element = size_of(dtype());
    const auto start = [&](int64_t row) {
      return offset_ + ((block.rows.begin + row) * row_stride_ + block.cols.begin * col_stride_) * element;
    };
    if (col_stride_ == 1 && row_stride_ == out.cols && out.stride == out.cols) {
      return bytes_->read(start(0), out.data, out.rows * out.cols * element);
    }
    std::vector<std::byte> spread(col_stride_ == 1 ? 0 : ((out.cols - 1) * col_stride_ + 1) * element);
    for (int64_t row = 0; row < out.rows; ++row) {
      if (col_stride_ == 1) {
        bytes_->read(start(row), out.row(row), out.cols * element);
        continue;
      }
      bytes_->read(start(row), spread.data(), std::ssize(spread));
      for (int64_t col = 0; col < out.cols; ++col) {
        std::memcpy(out.row(row) + col * element, &spread[col * col_stride_ * element], element);
      }
    }
  }

  BytesPtr bytes_;
  int64_t offset_;
  int64_t row_stride_;
  int64_t col_stride_;
};

class UnreadableTensor final : public Tensor {
 public:
  using Tensor::Tensor;
  void read(const Block& /*block*/, const Matrix& /*out*/) const override { expect_shape(shape()); }
};

// Infinity and NaN have every bit of the exponent set.
template <class Bits>
int64_t count_largest_exponents(const std::byte* values, int64_t count, Bits exponent) {
  int64_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, values + sizeof(Bits) * i, sizeof(Bits));
    found += (bits & exponent) == exponent ? 1 : 0;
  }
  return found;
}

int64_t count_not_finite(const std::byte* values, DType dtype, int64_t count) {
  if (dtype == DType::F32) return count_largest_exponents<uint32_t>(values, count, 0x7f800000);
  return count_largest_exponents<uint16_t>(values, count, dtype == DType::F16 ? 0x7c00 : 0x7f80);
}

// The number of elements from the first to the last, or unset if it is absurd.
std::optional<int64_t> extent_of(const Shape& shape, const Shape& strides) {
  int64_t extent = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const std::optional<int64_t> reach = element_count({shape[axis] - 1, strides[axis]});
    if (!reach || *reach > kMaxElements - extent) return std::nullopt;
    extent += *reach;
  }
  return extent;
}

}  // namespace

std::string shape_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", size);
  return fmt::format("[{}]", excerpt(text));
}

std::optional<int64_t> element_count(const Shape& shape) {
  int64_t product = 1;  // Of the sizes other than 0, so that no part of a shape overflows either.
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0 || size > kMaxElements / product) return std::nullopt;
    empty = empty || size == 0;
    product *= std::max<int64_t>(size, 1);
  }
  return empty ? 0 : product;
}

std::string Bytes::head(int64_t most) const {
  std::string bytes(std::min(most, size()), '\0');
  read(0, bytes.data(), std::ssize(bytes));
  return bytes;
}

BytesPtr file_bytes(const std::filesystem::path& path) {
  require_file(path);
  return std::make_shared<FileBytes>(path);
}

BytesPtr memory_bytes(std::string content) { return std::make_shared<MemoryBytes>(std::move(content)); }

Range StoredQuantization::groups_of(Range cols) const {
  if (!column_groups) return {group_of(cols.begin), group_of(cols.end - 1) + 1};
  const auto [lowest, highest] =
      std::ranges::minmax(std::span(*column_groups).subspan(cols.begin, cols.size()));
  return {lowest, highest + 1};
}

void StoredQuantization::set_column_groups(std::vector<int32_t> groups) {
  column_groups = nullptr;
  int64_t col = 0;
  if (std::ranges::all_of(groups, [&](int32_t group) { return group == group_of(col++); })) return;
  column_groups = std::make_shared<std::vector<int32_t>>(std::move(groups));
}

int64_t Tensor::rows() const { return shape().empty() ? 1 : shape()[0]; }

int64_t Tensor::cols() const {
  int64_t cols = 1;
  for (size_t axis = 1; axis < shape().size(); ++axis) cols *= shape()[axis];
  return cols;
}

std::vector<Block> Tensor::row_blocks() const {
  constexpr int64_t kValuesAtOnce = 1 << 18;
  const int64_t step = std::max(ceil_div(kValuesAtOnce, cols()), quantization().least_block_rows);
  std::vector<Block> blocks;
  for (int64_t row = 0; row < rows(); row += step)
    blocks.push_back({{row, std::min(rows(), row + step)}, {0, cols()}});
  return blocks;
}

void Tensor::expect_shape(const Shape& expected) const {
  if (!description_.defect.empty()) fail("{} {}", origin(), description_.defect);
  if (shape() != expected) {
    fail("{} has shape {}; the model's configuration calls for {}", origin(), shape_text(shape()),
         shape_text(expected));
  }
}

std::vector<float> Tensor::read_floats(const Block& block) const {
  std::vector<float> values(block.rows.size() * block.cols.size());
  read(block, host_matrix(values.data(), DType::F32, block.rows.size(), block.cols.size()));
  return values;
}

void Tensor::fill_levels(const Block& /*block*/, Levels& /*out*/, int64_t /*first_row*/) const {
  fail("internal error: {} is not quantized", origin());
}

Levels Tensor::read_levels(const Block& block) const {
  Levels levels;
  levels.resize(block.rows.size(), block.cols.size(), quantization().groups_of({0, cols()}).end);
  fill_levels(block, levels, 0);
  return levels;
}

TensorPtr Tensor::expert(int64_t /*index*/) const {
  expect_shape(shape());
  fail("{} has permuted axes; expected a contiguous tensor", origin());
}

Tensor::Description Tensor::describe_expert(int64_t index) const {
  return {fmt::format("expert {} of {}", index, origin()),
          {shape().begin() + 1, shape().end()},
          dtype(),
          description_.defect};
}

TensorPtr stored_tensor(const Tensor::Description& description, const BytesPtr& bytes, int64_t offset,
                        Shape strides) {
  const auto& [origin, shape, dtype, defect, quantization] = description;
  const auto unreadable = [&](const char* why) {
    return unreadable_tensor({description.origin, description.shape, description.dtype, why});
  };
  const std::optional<int64_t> count = element_count(shape);
  if (!count) fail("{} has the impossible shape {}", origin, shape_text(shape));
  if (*count == 0) return unreadable("is empty");
  if (strides.empty()) {
    int64_t stride = *count;
    for (const int64_t size : shape) strides.push_back(stride /= size);
  }
  const std::optional<int64_t> extent =
      strides.size() == shape.size() ? extent_of(shape, strides) : std::nullopt;
  if (!extent || offset < 0 || offset > bytes->size() - *extent * size_of(dtype)) {
    fail("{} does not fit its {} bytes of storage: it has shape {} and strides {}, from byte {}", origin,
         bytes->size(), shape_text(shape), shape_text(strides), offset);
  }
  if (*count > *extent) return unreadable("repeats its stored elements; expected a weight");

  // The axes after the first must collapse into one run of columns.
  int64_t col_stride = 1;
  int64_t cols = 1;
  for (size_t axis = shape.size(); axis-- > 1;) {
    if (shape[axis] == 1) continue;
    if (cols == 1) col_stride = strides[axis];
    if (strides[axis] % cols != 0 || strides[axis] / cols != col_stride) {
      return unreadable("has permuted axes; expected a contiguous tensor");
    }
    cols *= shape[axis];
  }
  const int64_t row_stride = shape.empty() ? 1 : strides[0];
  if (shape.size() == 2 && row_stride == 1 && col_stride > 1) {
    const Tensor::Description flipped{origin, {shape[1], shape[0]}, dtype};
    return transposed(std::make_shared<StoredTensor>(flipped, bytes, offset, col_stride, 1));
  }
  return std::make_shared<StoredTensor>(description, bytes, offset, row_stride, col_stride);
}

void add_once(TensorMap& tensors, const std::string& name, const TensorPtr& tensor) {
  const auto [entry, added] = tensors.emplace(name, tensor);
  if (!added) fail("{} is stored a second time, as {}", entry->second->origin(), tensor->origin());
}

TensorPtr unreadable_tensor(const Tensor::Description& description) {
  return std::make_shared<UnreadableTensor>(description);
}

void convert_matrix(const Matrix& from, const Matrix& to, const std::string& origin) {
  const bool dense = from.stride == from.cols && to.stride == to.cols;
  const int64_t count = dense ? from.rows * from.cols : from.cols;
  for (int64_t row = 0; row < (dense ? 1 : from.rows); ++row) {
    convert(from.row(row), from.dtype, to.row(row), to.dtype, count);
    if (to.dtype != DType::F16 || from.dtype == DType::F16) continue;
    const int64_t not_finite = count_not_finite(to.row(row), to.dtype, count);
    if (not_finite > 0 && not_finite > count_not_finite(from.row(row), from.dtype, count)) {
      fail("{} holds a value that does not fit fp16, whose largest is 65504; use --dtype bf16 or fp32",
           origin);
    }
  }
}

void require_finite(const Matrix& values, const std::string& origin) {
  for (int64_t row = 0; row < values.rows; ++row) {
    if (count_not_finite(values.row(row), values.dtype, values.cols) > 0)
      fail("{} holds a value that is not finite", origin);
  }
}

Matrix host_matrix(void* values, DType dtype, int64_t rows, int64_t cols) {
  return {static_cast<std::byte*>(values), dtype, rows, cols, cols};
}

}  // namespace lockstep
