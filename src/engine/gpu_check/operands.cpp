#include "engine/gpu_check/operands.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace lockstep {

Floats RandomValues::between(int64_t count, float low, float high) {
  Floats values(count);
  for (float& value : values) {
    const float unrounded = low + (high - low) * static_cast<float>(below(4097)) / 4096;
    value = std::bit_cast<float>(std::bit_cast<uint32_t>(unrounded) & 0xffff0000U);
  }
  return values;
}

Floats RandomValues::fp8_rows(int64_t rows, int64_t cols, float bound) {
  Floats values(rows * cols);
  for (int64_t row = 0; row < rows; ++row) {
    const float unit = std::ldexp(1.0F, std::ilogb(bound) - 2 - static_cast<int>(below(2)));
    for (int64_t col = 0; col < cols; ++col)
      values[row * cols + col] = static_cast<float>(below(15) - 7) * unit;
    values[row * cols + below(cols)] = 7 * unit;  // The largest becomes FP8's, 448 = 7 * 64.
  }
  return values;
}

namespace {

// A weight is about `bound` at most.
Levels random_levels(const QuantFormat& format, int64_t rows, int64_t cols, float bound,
                     RandomValues& random) {
  const bool fp8 = format.element == Quantization::Fp8;
  const bool fp4 = format.element == Quantization::Fp4;
  const int64_t most = fp4 ? 12 : format.element == Quantization::Int4 ? 8 : 128;
  Levels levels;
  levels.resize(rows, cols, format.groups(cols));
  for (int8_t& level : levels.levels) {
    // In fp8, the 32 values from 8 to 120, with either sign.
    level = static_cast<int8_t>(fp8   ? 0x50 + random.below(32) + 0x80 * random.below(2)
                                : fp4 ? kFp4Levels.at(random.below(16))
                                      : random.below(2 * most) - most);
  }
  const float step = bound / static_cast<float>(most);
  levels.scales = random.between(std::ssize(levels.scales), step / 4, step);
  for (float& zero : levels.zeros)
    zero = format.zero_points ? static_cast<float>(random.below(129) - 64) * format.zero_unit() : 0;
  return levels;
}

template <class Element>
void repeat_rows(std::vector<Element>& rows) {
  const size_t period = rows.size();
  rows.resize(period / RepeatingWeights::kPeriod * (RepeatingWeights::kPeriod + kPackRows));
  for (size_t i = period; i < rows.size(); ++i) rows[i] = rows[i - period];
}

}  // namespace

RepeatingWeights::RepeatingWeights(const MatrixShape& shape, float bound, RandomValues& random)
    : shape_(shape) {
  const auto [all_rows, cols, format] = shape;
  if (format.is_quantized() && format != kFp8ByRow) {
    const Levels levels = random_levels(format, kPeriod, cols, bound, random);
    for (int64_t row = 0; row < kPeriod; ++row) {
      for (int64_t col = 0; col < cols; ++col)
        values_.push_back(
            levels.weight(format.element, row, col, format.group == 0 ? 0 : col / format.group));
    }
    packed_.pack(format, levels);
    repeat_rows(packed_.values);
    repeat_rows(packed_.scales);
    repeat_rows(packed_.zeros);
  } else {
    values_ = format == kFp8ByRow ? random.fp8_rows(kPeriod, cols, bound)
                                  : random.between(kPeriod * cols, -bound, bound);
  }
  repeat_rows(values_);
}

std::span<const float> RepeatingWeights::row(int64_t index) const {
  return std::span(values_).subspan(index % kPeriod * shape_.cols, shape_.cols);
}

void RepeatingWeights::pack(Backend& backend, const PackedMatrix& matrix) const {
  const auto [rows, cols, format] = matrix.shape;
  const bool takes_levels = format.is_quantized() && !packed_.values.empty();
  const DType dtype = backend.info().dtype;
  const int64_t count = takes_levels ? 0 : std::min(rows * cols, std::ssize(values_));
  std::vector<std::byte> dense(count * size_of(dtype));
  if (count > 0) convert(values_.data(), DType::F32, dense.data(), dtype, count);
  for (int64_t first = 0; first < rows; first += kPackRows) {
    const int64_t from = first % kPeriod;
    const Range part{first, std::min(first + kPackRows, rows)};
    backend.memory().pack(matrix, takes_levels
                                      ? HostRows::of(part, packed_, matrix.shape, from)
                                      : HostRows{first, part.size(), &dense[from * cols * size_of(dtype)]});
  }
}

std::byte* TrialMemory::allocate(int64_t bytes, Memory use) {
  return buffers_.emplace_back(backend_.memory().allocate(std::max<int64_t>(bytes, 256), use)).get();
}

Matrix TrialMemory::matrix_like(const Matrix& original, Memory use) {
  Matrix matrix = original;
  if (original.dtype != DType::F32) matrix.dtype = backend_.info().activation_dtype;
  const int64_t skipped =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(original.data) % 256) / size_of(original.dtype);
  matrix.data = allocate((skipped + matrix.rows * matrix.stride) * size_of(matrix.dtype), use) +
                skipped * size_of(matrix.dtype);
  return matrix;
}

Caches TrialMemory::caches(const PerCache<int32_t>& blocks, const PerCache<int64_t>& block_bytes) {
  Caches caches;
  for (const CacheKind kind : kCacheKinds)
    caches[kind] = {allocate(blocks[kind] * block_bytes[kind], Memory::Cache), block_bytes[kind]};
  return caches;
}

const void* TrialMemory::uploaded(std::span<const std::byte> bytes) {
  std::byte* data = allocate(std::ssize(bytes), Memory::Weights);
  backend_.memory().upload(data, bytes.data(), std::ssize(bytes));
  return data;
}

const float* TrialMemory::floats(const Floats& values) {
  return static_cast<const float*>(uploaded(std::as_bytes(std::span(values))));
}

const int32_t* TrialMemory::integers(const std::vector<int32_t>& values) {
  return static_cast<const int32_t*>(uploaded(std::as_bytes(std::span(values))));
}

PackedMatrix TrialMemory::weights(const RepeatingWeights& weights, const MatrixShape& shape) {
  const PackedMatrix matrix{allocate(backend_.memory().packed_bytes(shape), Memory::Weights), shape};
  weights.pack(backend_, matrix);
  return matrix;
}

void TrialMemory::write(const Matrix& matrix, const Floats& values) const {
  const int64_t row_bytes = matrix.stride * size_of(matrix.dtype);
  const int64_t given = std::min(matrix.rows, std::ssize(values) / matrix.cols);
  std::vector<std::byte> bytes(given * row_bytes, std::byte{0xff});  // A NaN in every dtype.
  for (int64_t row = 0; row < given; ++row)
    convert(&values[row * matrix.cols], DType::F32, &bytes[row * row_bytes], matrix.dtype, matrix.cols);
  backend_.memory().upload(matrix.data, bytes.data(), std::ssize(bytes));
  for (int64_t done = given; done < matrix.rows; done *= 2)
    backend_.memory().copy(matrix.row(done), matrix.data, std::min(done, matrix.rows - done) * row_bytes);
}

void TrialMemory::spoil(const Matrix& matrix) const { write(matrix, Floats(matrix.cols, NAN)); }

Floats TrialMemory::read(const Matrix& matrix) const {
  const int64_t row_bytes = matrix.stride * size_of(matrix.dtype);
  std::vector<std::byte> bytes(matrix.rows * row_bytes);
  backend_.memory().download(bytes.data(), matrix.data, std::ssize(bytes));
  Floats values(matrix.rows * matrix.cols);
  for (int64_t row = 0; row < matrix.rows; ++row)
    convert(&bytes[row * row_bytes], matrix.dtype, &values[row * matrix.cols], DType::F32, matrix.cols);
  return values;
}

}  // namespace lockstep
