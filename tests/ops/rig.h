#pragma once

#include "ops/target.h"
#include "ops/values.h"

namespace lockstep::test {

enum class Layout {
  Aligned,    // As an Arena lays it out.
  Unaligned,  // Columns from the middle of a wider matrix, with an odd stride.
  Far,        // The last row starts more than 2^32 bytes after the first.
};

// A weight matrix as a back end is given it, and the values that this stands for.
struct Weights {
  Weights() = default;
  // With `device_rounds`, the format is kFp8ByRow, and the back end is given the values to round.
  Weights(Values exact, DType dtype, QuantFormat format = {}, bool device_rounds = false);

  MatrixShape shape;
  Values values;
  std::vector<uint8_t> stored;
  std::vector<uint8_t> scales;
  std::vector<int8_t> zeros;
  std::vector<int32_t> input_order;  // These two are as in PackedMatrix, or empty.
  Values input_scales;
};

// Of each kind that a back end tells apart: every element, type of scale and size of group.
std::vector<QuantFormat> quantized_formats();

// A back end with the buffers of one test. All that it hands out is full of NaN, surroundings included.
class Rig {
 public:
  explicit Rig(const Target& target, BackendOptions options = {}, Group* group = nullptr);

  Backend& backend() { return *backend_; }
  Backend* operator->() { return backend_.get(); }

  Matrix matrix(DType dtype, int64_t rows, int64_t cols, Layout layout = Layout::Aligned,
                Memory use = Memory::Scratch);
  const float* floats(const Values& values);  // Null if there are none.
  std::byte* bytes(int64_t count, Memory use = Memory::Scratch);
  PackedMatrix pack(const Weights& weights);
  // An expert with nothing stored is left full of NaN. `biases` has a row for each, or none.
  ExpertMatrices pack(const std::vector<Weights>& experts, const Values& biases);
  // Other layers' shares lie between the entries.
  CacheView cache(int64_t entries, int64_t entry_bytes, bool far);

  void write(const Matrix& matrix, const Values& values);  // To its first rows.
  Values read(const Matrix& matrix);
  // Whether something was written between the rows of a matrix, or between the entries of a cache.
  bool wrote_out_of_bounds();

 private:
  // `count` pieces of `bytes`, `stride` apart, of which only [used_from, used_to) may be written.
  struct Guarded {
    std::byte* base;
    int64_t count, stride, bytes, used_from, used_to;
  };

  std::byte* allocate(int64_t bytes, Memory use);
  std::byte* allocate_guarded(Guarded region, Memory use);
  const int32_t* integers(const std::vector<int32_t>& values);  // Null if there are none.
  void pack_into(const PackedMatrix& packed, const Weights& weights);

  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
  std::vector<Guarded> guarded_;
};

}  // namespace lockstep::test
