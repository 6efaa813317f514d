#include "checkpoint/quantized.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace lockstep {

void QuantizedTensor::read(const Block& block, const Matrix& out) const {
  if (out.rows == 0 || out.cols == 0) return;
  const StoredQuantization& stored = quantization();
  const Levels levels = read_levels(block);
  std::vector<int64_t> groups(out.cols);
  for (int64_t col = 0; col < out.cols; ++col) groups[col] = stored.group_of(block.cols.begin + col);
  std::vector<float> values(out.cols);
  for (int64_t row = 0; row < out.rows; ++row) {
    for (int64_t col = 0; col < out.cols; ++col) {
      values[col] = levels.weight(stored.format.element, row, col, groups[col]);
      if (stored.input_scales) values[col] *= (*stored.input_scales)[block.cols.begin + col];
    }
    convert_matrix(host_matrix(values.data(), DType::F32, 1, out.cols), out.row_range(row, 1), origin());
  }
}

void QuantizedTensor::require_finite_levels(const Block& block, const Levels& levels,
                                            int64_t first_row) const {
  const Range groups = quantization().groups_of(block.cols);
  const bool fp8 = quantization().format.element == Quantization::Fp8;
  for (int64_t row = first_row; row < first_row + block.rows.size(); ++row) {
    const float* scales = &levels.scales[row * levels.groups];
    if (!std::all_of(scales + groups.begin, scales + groups.end,
                     [](float scale) { return std::isfinite(scale); }))
      fail("{} has a scale that is not finite", origin());
    const int8_t* bits = &levels.levels[row * levels.cols];
    if (fp8 &&
        std::count_if(bits, bits + levels.cols, [](int8_t value) { return (value & 0x7f) == 0x7f; }) > 0)
      fail("{} holds a value that is not finite", origin());
  }
}

}  // namespace lockstep
