#include <algorithm>

#include "checkpoint/quantized.h"
#include "checkpoint/shards/rank_file.h"
#include "checkpoint/shards/shards.h"
#include "core/error.h"

namespace lockstep {
namespace {

// One rank's file's part of a quantized tensor, laid out as PackedLevels. Its chunks begin at its first
// column.
struct QuantizedShare {
  Block block;
  Range groups;
  RawTensorPtr values;
  TensorPtr scales;
  RawTensorPtr zeros;  // Optional.
};

class QuantizedShares final : public QuantizedTensor {
 public:
  QuantizedShares(Description description, std::vector<QuantizedShare> shares)
      : QuantizedTensor(std::move(description)), shares_(std::move(shares)) {}

  void fill_levels(const Block& block, Levels& out, int64_t first_row) const override {
    const auto overlap = [](Range a, Range b) {
      return Range{std::max(a.begin, b.begin), std::min(a.end, b.end)};
    };
    for (const QuantizedShare& share : shares_) {
      const Block part{overlap(block.rows, share.block.rows), overlap(block.cols, share.block.cols)};
      if (part.rows.size() > 0 && part.cols.size() > 0)
        copy(share, part, out, first_row + part.rows.begin - block.rows.begin,
             part.cols.begin - block.cols.begin);
    }
  }

 private:
  void copy(const QuantizedShare& share, const Block& part, Levels& out, int64_t first_row,
            int64_t first_col) const {
    const QuantFormat& format = quantization().format;
    const Range rows{part.rows.begin - share.block.rows.begin, part.rows.end - share.block.rows.begin};
    const int64_t skipped = part.cols.begin - share.block.cols.begin;
    const Range bytes{skipped / kChunkCols * format.chunk_bytes(),
                      format.value_bytes(skipped + part.cols.size())};
    std::vector<uint8_t> values(rows.size() * bytes.size());
    share.values->read_elements({rows, bytes}, values.data());
    const int64_t groups = share.groups.size();
    const std::vector<float> scales = share.scales->read_floats({rows, {0, groups}});
    std::vector<int8_t> zeros(scales.size());
    if (share.zeros) share.zeros->read_elements({rows, {0, groups}}, zeros.data());
    std::vector<int8_t> levels(skipped % kChunkCols + part.cols.size());
    for (int64_t row = 0; row < rows.size(); ++row) {
      unpack_levels(format.element, &values[row * bytes.size()], std::ssize(levels), levels.data());
      std::copy_n(&levels[skipped % kChunkCols], part.cols.size(),
                  &out.levels[(first_row + row) * out.cols + first_col]);
      const int64_t at = (first_row + row) * out.groups + share.groups.begin;
      std::copy_n(&scales[row * groups], groups, &out.scales[at]);
      for (int64_t group = 0; group < groups; ++group)
        out.zeros[at + group] = static_cast<float>(zeros[row * groups + group]) * format.zero_unit();
    }
  }

  std::vector<QuantizedShare> shares_;
};

template <class Element>
std::vector<Element> read_list(const RankFile& file, const std::string& name, int64_t count) {
  const RawTensorPtr bytes = file.byte_matrix(name, count, sizeof(Element));
  std::vector<Element> values(count);
  bytes->read_elements(bytes->all(), values.data());
  return values;
}

// In version 1, groups begin anew at each share's first column.
std::vector<int32_t> groups_within_shares(const std::vector<Share>& shares) {
  std::vector<int32_t> groups;
  for (const auto& [file, block] : shares) {
    const int32_t first = groups.empty() ? 0 : groups.back() + 1;
    for (int32_t col = 0; block.rows.begin == 0 && col < block.cols.size(); ++col)
      groups.push_back(first + col / kChunkCols);
  }
  return groups;
}

}  // namespace

TensorPtr join_quantized_shares(const std::string& name, Tensor::Description description,
                                const std::vector<Share>& shares, int version) {
  StoredQuantization& stored = description.quantization;
  const QuantFormat& format = stored.format;
  std::vector<QuantizedShare> parts;
  parts.reserve(shares.size());
  for (const auto& [file, block] : shares)
    parts.push_back(
        {.block = block,
         .values = file->byte_matrix(name, block.rows.size(), format.value_bytes(block.cols.size()))});

  const RankFile& first = *shares.front().file;
  const int64_t cols = description.shape[1];
  if (version == 1) stored.set_column_groups(groups_within_shares(shares));
  if (first.has(name + kColumnGroupsSuffix)) {
    std::vector<int32_t> groups = read_list<int32_t>(first, name + kColumnGroupsSuffix, cols);
    if (std::ranges::any_of(groups, [&](int32_t group) { return group < 0 || group >= cols; }))
      fail("{} names a group that a row of {} columns cannot have",
           first.origin_of(name + kColumnGroupsSuffix), cols);
    stored.set_column_groups(std::move(groups));
  }
  if (first.has(name + kInputScalesSuffix))
    stored.input_scales =
        std::make_shared<std::vector<float>>(read_list<float>(first, name + kInputScalesSuffix, cols));

  for (size_t i = 0; i < parts.size(); ++i) {
    const auto& [file, block] = shares[i];
    parts[i].groups = stored.groups_of(block.cols);
    const Shape shape{block.rows.size(), parts[i].groups.size()};
    const std::string scales = name + kScalesSuffix;
    parts[i].scales =
        stored_tensor({file->origin_of(scales), shape, format.scale_type}, file->entry(scales), 0);
    if (format.zero_points) parts[i].zeros = file->byte_matrix(name + kZerosSuffix, shape[0], shape[1]);
  }
  return std::make_shared<QuantizedShares>(std::move(description), std::move(parts));
}

}  // namespace lockstep
