#include "checkpoint/low_rank.h"

#include <algorithm>
#include <array>

#include "core/spread.h"

namespace lockstep {
namespace {

constexpr int64_t kStrip = 32;  // Columns whose sums stay in registers.

// `right` is one strip, [rank, kStrip].
void add_strip(const float* left, const float* right, int64_t rank, float factor, float* values,
               int64_t count) {
  std::array<float, kStrip> sums{};
  for (int64_t k = 0; k < rank; ++k) {
#pragma GCC unroll 32
    for (int64_t col = 0; col < kStrip; ++col) sums[col] += left[k] * right[k * kStrip + col];
  }
  for (int64_t col = 0; col < count; ++col) values[col] += factor * sums[col];
}

class PlusLowRank final : public Tensor {
 public:
  PlusLowRank(const TensorPtr& base, TensorPtr left, TensorPtr right, float factor)
      : Tensor({base->origin() + " with its adapter", base->shape(), base->dtype()}),
        base_(base),
        left_(std::move(left)),
        right_(std::move(right)),
        factor_(factor) {}

  void read(const Block& block, const Matrix& out) const override {
    const int64_t rank = right_->rows();
    std::vector<float> values = base_->read_floats(block);
    const std::vector<float> left = left_->read_floats({block.rows, {0, rank}});
    const std::vector<float> right = right_->read_floats({{0, rank}, block.cols});
    spread_over_cores(ceil_div(out.cols, kStrip), out.rows * out.cols * rank / 8, [&](Range strips) {
      std::vector<float> strip(rank * kStrip);
      for (int64_t first = strips.begin * kStrip; first < strips.end * kStrip; first += kStrip) {
        const int64_t count = std::min(kStrip, out.cols - first);
        for (int64_t k = 0; k < rank; ++k)
          std::copy_n(&right[k * out.cols + first], count, &strip[k * kStrip]);
        for (int64_t row = 0; row < out.rows; ++row)
          add_strip(&left[row * rank], strip.data(), rank, factor_, &values[row * out.cols + first], count);
      }
    });
    const Matrix merged = host_matrix(values.data(), DType::F32, out.rows, out.cols);
    require_finite(merged, origin());
    convert_matrix(merged, out, origin());
  }

 private:
  TensorPtr base_;
  TensorPtr left_;
  TensorPtr right_;
  float factor_;
};

}  // namespace

TensorPtr plus_low_rank(const TensorPtr& base, const TensorPtr& left, const TensorPtr& right, float factor) {
  return std::make_shared<PlusLowRank>(base, left, right, factor);
}

}  // namespace lockstep
