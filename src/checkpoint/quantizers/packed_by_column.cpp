// AWQ and GPTQ. Both keep scales as [groups, outputs], and pack zero points along the outputs.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "checkpoint/quantized.h"
#include "checkpoint/quantizers/module.h"
#include "core/error.h"

namespace lockstep {
namespace {

// AWQ keeps output j of each eight in this field of their word.
constexpr std::array kAwqFields = {0, 4, 1, 5, 2, 6, 3, 7};

struct Parts {
  Packing packing;
  int bits;
  RawTensorPtr levels;
  RawTensorPtr zeros;
  TensorPtr scales;
};

class PackedByColumn final : public QuantizedTensor {
 public:
  PackedByColumn(Description description, Parts parts)
      : QuantizedTensor(std::move(description)), parts_(std::move(parts)) {}

  void fill_levels(const Block& block, Levels& out, int64_t first_row) const override {
    int8_t* const levels = &out.levels[first_row * out.cols];
    parts_.packing == Packing::Awq ? read_awq(block, levels) : read_gptq(block, levels);
    const Range groups = quantization().groups_of(block.cols);
    const std::vector<float> scales = parts_.scales->read_floats({groups, block.rows});
    const Range words = words_of(block.rows, parts_.bits);
    const std::vector<uint32_t> zeros = read_zeros(parts_, {groups, words});
    for (int64_t row = 0; row < block.rows.size(); ++row) {
      const int64_t output = block.rows.begin + row - words.begin * per_word();
      const int64_t field = parts_.packing == Packing::Awq ? output / 8 * 8 + kAwqFields[output % 8] : output;
      for (int64_t group = 0; group < groups.size(); ++group) {
        const int64_t at = (first_row + row) * out.groups + groups.begin + group;
        out.scales[at] = scales[group * block.rows.size() + row];
        out.zeros[at] = level_of_field(&zeros[group * words.size()], field, parts_.bits);
      }
    }
    require_finite_levels(block, out, first_row);
  }

  // gptqmodel takes GPTQ's 1 from each field by one subtraction from the whole word, so that a zero point of
  // 0 borrows from the next. One addition undoes that, and is right for other writers' words too.
  static std::vector<uint32_t> read_zeros(const Parts& parts, const Block& block) {
    std::vector<uint32_t> words = parts.zeros->read_words(block);
    if (parts.packing != Packing::Gptq) return words;
    for (uint32_t& word : words) word += parts.bits == 4 ? 0x11111111U : 0x01010101U;
    return words;
  }

 private:
  int64_t per_word() const { return 32 / parts_.bits; }

  // Both of these transpose, a cache line of each output's levels at a time.
  static constexpr int64_t kStrip = 64;

  void read_awq(const Block& block, int8_t* out) const {
    const Range words = words_of(block.rows, parts_.bits);
    const int64_t cols = block.cols.size();
    for (int64_t first = 0; first < cols; first += kStrip) {
      const int64_t count = std::min(kStrip, cols - first);
      const std::vector<uint32_t> strip =
          parts_.levels->read_words({{block.cols.begin + first, block.cols.begin + first + count}, words});
      for (int64_t word = words.begin; word < words.end; ++word) {
        std::array<uint32_t, kStrip> column{};
        for (int64_t k = 0; k < count; ++k) column[k] = strip[k * words.size() + word - words.begin];
        for (int64_t row = std::max(8 * word, block.rows.begin); row < std::min(8 * word + 8, block.rows.end);
             ++row) {
          int8_t* const levels = out + (row - block.rows.begin) * cols + first;
          const int shift = 4 * kAwqFields[row % 8];
          for (int64_t k = 0; k < count; ++k) levels[k] = static_cast<int8_t>((column[k] >> shift & 15) - 8);
        }
      }
    }
  }

  void read_gptq(const Block& block, int8_t* out) const {
    const Range words = words_of(block.cols, parts_.bits);
    const int64_t rows = block.rows.size();
    const int64_t step = per_word();
    for (int64_t first = words.begin; first < words.end; first += kStrip / step) {
      const Range some{first, std::min(words.end, first + kStrip / step)};
      const Range cols{std::max(some.begin * step, block.cols.begin),
                       std::min(some.end * step, block.cols.end)};
      const std::vector<uint32_t> strip = parts_.levels->read_words({some, block.rows});
      for (int64_t row = 0; row < rows; ++row) {
        std::array<int8_t, kStrip + sizeof(uint64_t)> levels;
        for (int64_t word = 0; word < some.size(); ++word) {
          const uint64_t bytes = levels_of_word(strip[word * rows + row], parts_.bits);
          std::memcpy(&levels[word * step], &bytes, sizeof bytes);
        }
        std::memcpy(out + row * block.cols.size() + cols.begin - block.cols.begin,
                    &levels[cols.begin - some.begin * step], cols.size());
      }
    }
  }

  Parts parts_;
};

// A config may set other widths for some modules, by patterns. The zero points' shape tells as much.
int bits_of(const Tensor& zeros, int64_t outputs, Packing packing) {
  if (zeros.cols() == ceil_div(outputs, 8)) return 4;
  if (zeros.cols() == ceil_div(outputs, 4) && packing != Packing::Awq) return 8;
  fail("{} has {} words for {} outputs, which makes {} bits; expected 4, or 8 in GPTQ. {}", zeros.origin(),
       zeros.cols(), outputs, 32 * zeros.cols() / outputs, kOtherFormatAdvice);
}

int64_t group_of(const Tensor& scales, int64_t inputs, int64_t stated) {
  const int64_t groups = scales.rows();
  if (groups == 1) return 0;
  if (stated > 0 && ceil_div(inputs, stated) == groups) return stated;
  if (inputs % (groups * kChunkCols) == 0) return inputs / groups;
  fail("{} has {} groups for {} inputs; expected groups of a multiple of {}. {}", scales.origin(), groups,
       inputs, kChunkCols, kOtherFormatAdvice);
}

// A symmetric GPTQ matrix stores zero points too, all at the middle level.
bool has_zero_points(const Parts& parts) {
  const uint32_t middles = parts.bits == 4 ? 0x88888888U : 0x80808080U;
  const Block all = parts.zeros->all();
  const auto off_middle = [&](Range groups) {
    return std::ranges::any_of(PackedByColumn::read_zeros(parts, {groups, all.cols}),
                               [&](uint32_t word) { return word != middles; });
  };
  return off_middle({0, 1}) || off_middle(all.rows);  // The first group spares most asymmetric ones the rest.
}

std::shared_ptr<const std::vector<float>> reciprocals_of(const Tensor& divisors, int64_t inputs) {
  divisors.expect_shape({inputs});
  std::vector<float> values = divisors.read_floats(divisors.all());
  if (std::ranges::count(values, 1.0F) == inputs) return nullptr;
  for (float& value : values) {
    if (!std::isnormal(value)) fail("{} holds {}; expected a number to divide by", divisors.origin(), value);
    value = 1 / value;
  }
  return std::make_shared<std::vector<float>>(std::move(values));
}

}  // namespace

TensorPtr read_packed_by_column(QuantizedModule& module, const QuantScheme& scheme,
                                const TensorPtr& input_divisors) {
  Parts parts{scheme.packing, 0, module.take_raw("qweight", {"I32"}), module.take_raw("qzeros", {"I32"}),
              module.take_floats("scales")};
  const int64_t groups = parts.scales->rows();
  const int64_t outputs = parts.scales->cols();
  parts.bits = bits_of(*parts.zeros, outputs, scheme.packing);
  expect_part_shape(*parts.zeros, {groups, parts.zeros->cols()});
  const bool awq = scheme.packing == Packing::Awq;
  const int64_t inputs = parts.levels->rows() * (awq ? 1 : 32 / parts.bits);
  expect_part_shape(*parts.levels, {parts.levels->rows(), awq ? parts.zeros->cols() : outputs});

  StoredQuantization stored{
      .format = {parts.bits == 4 ? Quantization::Int4 : Quantization::Int8,
                 group_of(*parts.scales, inputs, scheme.blocks.front().cols), parts.scales->dtype(),
                 has_zero_points(parts)},
      .input_scales = input_divisors ? reciprocals_of(*input_divisors, inputs) : nullptr,
      .rows_are_outputs = true,
      .least_block_rows = 1024};
  if (module.has("g_idx")) stored.set_column_groups(module.take_column_groups("g_idx", inputs, groups));
  return std::make_shared<PackedByColumn>(Tensor::Description{.origin = module.origin(),
                                                              .shape = {outputs, inputs},
                                                              .dtype = parts.scales->dtype(),
                                                              .quantization = stored},
                                          parts);
}

}  // namespace lockstep
