// MXFP4, as gpt-oss has it. A block of 32 inputs is 16 bytes of E2M1 values, the earlier of each two in the
// low half, and a scale of 2^(byte - 127).
#include <algorithm>
#include <cmath>

#include "checkpoint/quantized.h"
#include "checkpoint/quantizers/module.h"

namespace lockstep {
namespace {

constexpr int64_t kBlockBytes = kChunkCols / 2;

class Mxfp4 final : public QuantizedTensor {
 public:
  Mxfp4(Description description, RawTensorPtr blocks, RawTensorPtr exponents)
      : QuantizedTensor(std::move(description)),
        blocks_(std::move(blocks)),
        exponents_(std::move(exponents)) {}

  void fill_levels(const Block& block, Levels& out, int64_t first_row) const override {
    const Range groups = quantization().groups_of(block.cols);
    const int64_t row_bytes = groups.size() * kBlockBytes;
    std::vector<uint8_t> bytes(block.rows.size() * row_bytes);
    std::vector<uint8_t> exponents(block.rows.size() * groups.size());
    blocks_->read_elements({block.rows, {groups.begin * kBlockBytes, groups.end * kBlockBytes}},
                           bytes.data());
    exponents_->read_elements({block.rows, groups}, exponents.data());
    std::vector<int8_t> levels(2 * row_bytes);
    for (int64_t row = 0; row < block.rows.size(); ++row) {
      for (int64_t i = 0; i < row_bytes; ++i) {
        levels[2 * i] = kFp4Levels[bytes[row * row_bytes + i] & 15];
        levels[2 * i + 1] = kFp4Levels[bytes[row * row_bytes + i] >> 4];
      }
      std::copy_n(&levels[block.cols.begin % kChunkCols], out.cols,
                  &out.levels[(first_row + row) * out.cols]);
      for (int64_t group = 0; group < groups.size(); ++group) {
        const int exponent = exponents[row * groups.size() + group];
        const int64_t at = (first_row + row) * out.groups + groups.begin + group;
        // A level is twice its value. The largest byte stands for NaN.
        out.scales[at] = exponent == UINT8_MAX ? NAN : std::ldexp(0.5F, exponent - 127);
        out.zeros[at] = 0;
      }
    }
    require_finite_levels(block, out, first_row);
  }

 private:
  RawTensorPtr blocks_;
  RawTensorPtr exponents_;
};

}  // namespace

TensorPtr read_mxfp4(QuantizedModule& module) {
  const RawTensorPtr blocks = module.take_raw("weight_blocks", {"U8"}, 3);
  const RawTensorPtr exponents = module.take_raw("weight_scales", {"U8"});
  expect_part_shape(*blocks, {exponents->rows(), exponents->cols(), kBlockBytes});
  return std::make_shared<Mxfp4>(
      Tensor::Description{.origin = module.origin(),
                          .shape = {exponents->rows(), exponents->cols() * kChunkCols},
                          .dtype = DType::BF16,
                          .quantization = {kMxfp4}},
      blocks, exponents);
}

}  // namespace lockstep
