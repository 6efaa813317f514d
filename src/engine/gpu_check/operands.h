#pragma once

#include <random>
#include <span>

#include "backend/backend.h"
#include "models/caches.h"

// The made-up inputs of a trial, and the memory that holds them on a back end.
namespace lockstep {

using Floats = std::vector<float>;

// Draws the same numbers for the same seed. They have 8 significant bits, so every dtype holds them exactly.
class RandomValues {
 public:
  explicit RandomValues(uint32_t seed) : engine_(seed + 1) {}

  Floats between(int64_t count, float low, float high);
  // Rows that FP8 holds exactly, however they are scaled: whole numbers up to 7 times a power of two, which
  // differs among rows. They are about `bound` at most.
  Floats fp8_rows(int64_t rows, int64_t cols, float bound);
  int64_t below(int64_t bound) { return static_cast<int64_t>(engine_() % bound); }

 private:
  std::minstd_rand engine_;
};

// A random weight matrix whose rows repeat. However large it is, it is quick to make, and the CPU need only
// multiply by one period of it. The period is even, for gates, and has no other factor in common with a tile.
class RepeatingWeights {
 public:
  static constexpr int64_t kPeriod = 2 * 127;

  RepeatingWeights(const MatrixShape& shape, float bound, RandomValues& random);

  const MatrixShape& shape() const { return shape_; }
  // The values that the back end's format stands for.
  std::span<const float> row(int64_t index) const;
  // `matrix` has any number of rows, and is in shape()'s format or not quantized.
  void pack(Backend& backend, const PackedMatrix& matrix) const;

 private:
  MatrixShape shape_;
  // kPeriod + kPackRows rows, so that the rows of any one pack() follow each other.
  Floats values_;
  PackedLevels packed_;  // Empty if the back end is given values_.
};

// Owns what a trial allocates on one back end.
class TrialMemory {
 public:
  explicit TrialMemory(Backend& backend) : backend_(backend) {}

  Backend& backend() const { return backend_; }

  // Never null, even for a cache that is empty, as a convolution of one tap has.
  std::byte* allocate(int64_t bytes, Memory use = Memory::Scratch);
  // With the sizes, stride and alignment of `original`, which decide the kernels that a GPU takes.
  Matrix matrix_like(const Matrix& original, Memory use = Memory::Scratch);
  Caches caches(const PerCache<int32_t>& blocks, const PerCache<int64_t>& block_bytes);
  const float* floats(const Floats& values);
  const int32_t* integers(const std::vector<int32_t>& values);
  PackedMatrix weights(const RepeatingWeights& weights, const MatrixShape& shape);

  // `values` holds whole rows, which repeat until the matrix is full. What lies between rows becomes NaN.
  void write(const Matrix& matrix, const Floats& values) const;
  // Fills it with NaN, so that a result which is never written cannot pass.
  void spoil(const Matrix& matrix) const;
  Floats read(const Matrix& matrix) const;

 private:
  const void* uploaded(std::span<const std::byte> bytes);

  Backend& backend_;
  std::vector<Buffer> buffers_;
};

}  // namespace lockstep
