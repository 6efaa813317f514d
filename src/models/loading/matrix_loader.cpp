#include "models/loading/matrix_loader.h"

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "models/loading/placement.h"
#include "models/loading/segment_tensor.h"

namespace lockstep {
namespace {

constexpr int64_t kBlockElements = 1 << 20;

// Copies a segment's levels to their columns of the joined matrix, and gives each group there the scale of
// its first column. That is never padding.
void join_levels(const Weight& weight, const Placement& placement, Levels& to) {
  const StoredQuantization& stored = placement.tensor->quantization();
  const Levels from = placement.tensor->read_levels(placement.block);
  const std::vector<int32_t>& order = weight.input_order;
  const auto own_column = [&](int64_t col) {
    const int64_t own = (order.empty() ? col : order[col]) - placement.col;
    return own < from.cols ? own : -1;
  };
  std::vector<std::pair<int64_t, int64_t>> groups;  // In `to` and in `from`.
  for (int64_t group = 0; group < to.groups; ++group) {
    const int64_t own = own_column(group * weight.shape.format.group);
    if (own >= 0) groups.emplace_back(group, stored.group_of(placement.block.cols.begin + own));
  }
  std::vector<std::pair<int32_t, int32_t>> columns;  // Likewise.
  for (int64_t col = 0; col < std::ssize(order); ++col) {
    if (own_column(col) >= 0) columns.emplace_back(col, own_column(col));
  }
  for (int64_t from_row = 0; from_row < from.rows; ++from_row) {
    const int64_t row = placement.row + from_row * placement.row_step;
    const int8_t* const source = &from.levels[from_row * from.cols];
    int8_t* const target = &to.levels[row * to.cols];
    if (order.empty()) std::copy_n(source, from.cols, target + placement.col);
    for (const auto& [col, own] : columns) target[col] = source[own];
    for (const auto& [group, own] : groups) {
      to.scales[row * to.groups + group] = from.scales[from_row * from.groups + own];
      to.zeros[row * to.groups + group] = from.zeros[from_row * from.groups + own];
    }
  }
}

}  // namespace

void MatrixLoader::load(const Weight& weight) {
  const MatrixShape& shape = weight.shape;
  int64_t step = std::max<int64_t>(kBlockElements / shape.cols / kPackRows, 1) * kPackRows;
  bool takes_levels = shape.format.is_quantized();
  TensorMap quantized;
  for (const Segment& segment : weight.segments) {
    const TensorPtr& tensor = quantized[segment.source.name()] = tensor_for(segment, sources_);
    // Twice as many, for two segments whose rows alternate.
    step = std::max(step, round_up(2 * tensor->quantization().least_block_rows, kPackRows));
    takes_levels = takes_levels && !segment.is_rounded_by_device();
    if (segment.quantization.format.is_quantized() && !shape.format.is_quantized() &&
        weight.role != MatrixRole::Sensitive &&
        !(weight.role == MatrixRole::Expert && std::exchange(warned_of_experts_, true)))
      log::warn("{} is held unquantized: no one format suits it and what it is fused with",
                segment.source.name());
  }
  for (int64_t first = 0; first < shape.rows; first += step) {
    const Range rows{first, std::min(shape.rows, first + step)};
    backend_.memory().pack({weight.data, shape}, takes_levels ? read_quantized(weight, quantized, rows)
                                                              : read_unquantized(weight, rows));
  }
}

HostRows MatrixLoader::read_unquantized(const Weight& weight, Range rows) {
  const DType dtype = backend_.info().dtype;
  dense_.resize(std::max<size_t>(dense_.size(), rows.size() * weight.shape.cols * size_of(dtype)));
  const Matrix out = host_matrix(dense_.data(), dtype, rows.size(), weight.shape.cols);
  for (const Placement& placement : place(weight, sources_, rows))
    placement.tensor->read(placement.block, placement.within(out));
  return {rows.begin, rows.size(), out.data};
}

HostRows MatrixLoader::read_quantized(const Weight& weight, const TensorMap& quantized, Range rows) {
  const MatrixShape& shape = weight.shape;
  joined_.resize(rows.size(), shape.cols, shape.format.groups(shape.cols));
  if (!weight.input_order.empty()) std::ranges::fill(joined_.levels, 0);
  for (const Placement& placement : place(weight, quantized, rows)) join_levels(weight, placement, joined_);
  packed_.pack(shape.format, joined_);
  return HostRows::of(rows, packed_, shape);
}

}  // namespace lockstep
