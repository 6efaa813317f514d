// compressed-tensors and FP8. Levels, scales and zero points all have a row for each output, or block of
// them.
#include <algorithm>
#include <cstring>

#include "checkpoint/json_object.h"
#include "checkpoint/quantized.h"
#include "checkpoint/quantizers/module.h"
#include "core/error.h"

namespace lockstep {
namespace {

struct Parts {
  RawTensorPtr levels;  // A byte for each weight, or words of `bits` each.
  int bits = 8;
  TensorPtr scales;
  RawTensorPtr zeros;  // Optional. A byte for each scale, or words that hold those of consecutive rows.
  int64_t block_rows = 1;
};

class PackedByRow final : public QuantizedTensor {
 public:
  PackedByRow(Description description, Parts parts)
      : QuantizedTensor(std::move(description)), parts_(std::move(parts)) {}

  void fill_levels(const Block& block, Levels& out, int64_t first_row) const override {
    int8_t* const levels = &out.levels[first_row * out.cols];
    parts_.levels->type() == "I32" ? unpack(block, levels) : parts_.levels->read_elements(block, levels);
    const Block blocks{{block.rows.begin / parts_.block_rows, ceil_div(block.rows.end, parts_.block_rows)},
                       quantization().groups_of(block.cols)};
    const std::vector<float> scales = parts_.scales->read_floats(blocks);
    const std::vector<int8_t> zeros = read_zeros(blocks);
    const int64_t count = blocks.cols.size();
    for (int64_t row = 0; row < block.rows.size(); ++row) {
      const int64_t from = ((block.rows.begin + row) / parts_.block_rows - blocks.rows.begin) * count;
      const int64_t to = (first_row + row) * out.groups + blocks.cols.begin;
      std::copy_n(&scales[from], count, &out.scales[to]);
      std::copy_n(&zeros[from], count, &out.zeros[to]);
    }
    require_finite_levels(block, out, first_row);
  }

 private:
  int64_t per_word() const { return 32 / parts_.bits; }

  void unpack(const Block& block, int8_t* out) const {
    const Range words = words_of(block.cols, parts_.bits);
    const int64_t step = per_word();
    const std::vector<uint32_t> packed = parts_.levels->read_words({block.rows, words});
    std::vector<int8_t> levels(words.size() * step + sizeof(uint64_t));
    for (int64_t row = 0; row < block.rows.size(); ++row) {
      for (int64_t word = 0; word < words.size(); ++word) {
        const uint64_t bytes = levels_of_word(packed[row * words.size() + word], parts_.bits);
        std::memcpy(&levels[word * step], &bytes, sizeof bytes);
      }
      std::copy_n(&levels[block.cols.begin % step], block.cols.size(), out + row * block.cols.size());
    }
  }

  std::vector<int8_t> read_zeros(const Block& blocks) const {
    const int64_t count = blocks.cols.size();
    std::vector<int8_t> zeros(blocks.rows.size() * count);
    if (!parts_.zeros) return zeros;
    if (parts_.zeros->type() == "I8") {
      parts_.zeros->read_elements(blocks, zeros.data());
      const auto [lowest, highest] = std::ranges::minmax(zeros);
      if (parts_.bits == 4 && (lowest < -8 || highest > 7))
        fail("{} holds zero points from {} to {}; expected -8 to 7", parts_.zeros->origin(), lowest, highest);
      return zeros;
    }
    const Range words = words_of(blocks.rows, parts_.bits);
    const std::vector<uint32_t> packed = parts_.zeros->read_words({words, blocks.cols});
    for (int64_t row = blocks.rows.begin; row < blocks.rows.end; ++row) {
      for (int64_t group = 0; group < count; ++group) {
        zeros[(row - blocks.rows.begin) * count + group] = level_of_field(
            &packed[(row / per_word() - words.begin) * count + group], row % per_word(), parts_.bits);
      }
    }
    return zeros;
  }

  Parts parts_;
};

// Sets parts.levels and parts.bits, and returns the weight's shape.
Shape take_levels(QuantizedModule& module, Parts& parts) {
  if (!module.has("weight_packed")) {
    parts.levels = module.take_raw("weight", {"I8", "F8_E4M3"});
    return {parts.levels->rows(), parts.levels->cols()};
  }
  parts.levels = module.take_raw("weight_packed", {"I32"});
  const RawTensorPtr sizes = module.take_raw("weight_shape", {"I64", "I32"});
  expect_part_shape(*sizes, {2});
  Shape shape = sizes->read_integers();
  if (shape[1] < 1 || shape[1] > kMaxDimension)
    fail("{} holds {}; expected a matrix's shape", sizes->origin(), shape_text(shape));
  parts.bits = parts.levels->cols() == ceil_div(shape[1], 8) ? 4 : 8;
  expect_part_shape(*parts.levels, {shape[0], ceil_div(shape[1] * parts.bits, 32)});
  return shape;
}

// Its `rows` is never 0.
ScaleBlock block_of(const Tensor& scales, const Shape& shape, const QuantScheme& scheme) {
  for (const ScaleBlock& block : scheme.blocks) {
    const int64_t rows = block.rows == 0 ? shape[0] : block.rows;
    const int64_t groups = QuantFormat{.group = block.cols}.groups(shape[1]);
    if (scales.rows() == ceil_div(shape[0], rows) && scales.cols() == groups) return {rows, block.cols};
  }
  fail("{} has shape {}, which no group or block size in the config gives for a weight of shape {}",
       scales.origin(), shape_text(scales.shape()), shape_text(shape));
}

}  // namespace

TensorPtr read_packed_by_row(QuantizedModule& module, const QuantScheme& scheme, DType model_dtype) {
  Parts parts;
  const Shape shape = take_levels(module, parts);
  // Despite its name, weight_scale_inv multiplies too.
  parts.scales = module.take_floats(module.has("weight_scale_inv") ? "weight_scale_inv" : "weight_scale");
  const ScaleBlock block = block_of(*parts.scales, shape, scheme);
  parts.block_rows = block.rows;
  const bool fp8 = parts.levels->type() == "F8_E4M3";
  if (module.has("weight_zero_point") && !fp8) {
    parts.zeros = module.take_raw("weight_zero_point", {"I32", "I8"});
    const Shape packed{ceil_div(parts.scales->rows() * parts.bits, 32), parts.scales->cols()};
    expect_part_shape(*parts.zeros, parts.zeros->type() == "I8" ? parts.scales->shape() : packed);
  }
  const Quantization element = fp8               ? Quantization::Fp8
                               : parts.bits == 4 ? Quantization::Int4
                                                 : Quantization::Int8;
  StoredQuantization stored{{element, block.cols, parts.scales->dtype(), parts.zeros != nullptr}};
  if (module.has("weight_g_idx"))
    stored.set_column_groups(module.take_column_groups("weight_g_idx", shape[1], parts.scales->cols()));
  return std::make_shared<PackedByRow>(
      Tensor::Description{
          .origin = module.origin(), .shape = shape, .dtype = model_dtype, .quantization = stored},
      parts);
}

}  // namespace lockstep
