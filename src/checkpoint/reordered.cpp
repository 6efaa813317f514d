#include "checkpoint/reordered.h"

#include <algorithm>

#include "checkpoint/quantized.h"
#include "checkpoint/views.h"

namespace lockstep {
namespace {

void copy_headers(const Levels& from, int64_t from_row, Levels& to, int64_t row) {
  std::copy_n(&from.scales[from_row * from.groups], from.groups, &to.scales[row * to.groups]);
  std::copy_n(&from.zeros[from_row * from.groups], from.groups, &to.zeros[row * to.groups]);
}

class Reordered : public QuantizedTensor {
 public:
  Reordered(IndexOrder order, const TensorPtr& source, const StoredQuantization& stored)
      : QuantizedTensor({.origin = source->origin(),
                         .shape = source->shape(),
                         .dtype = source->dtype(),
                         .quantization = stored}),
        order_(std::move(order)),
        source_(source) {}

 protected:
  IndexOrder order_;
  TensorPtr source_;
};

class ReorderedRows final : public Reordered {
 public:
  using Reordered::Reordered;

  void fill_levels(const Block& block, Levels& out, int64_t first_row) const override {
    for (const Block& part : source_->row_blocks()) {
      const Levels some = source_->read_levels({part.rows, block.cols});
      for (int64_t row = 0; row < block.rows.size(); ++row) {
        const int64_t from = (*order_)[block.rows.begin + row] - part.rows.begin;
        if (from < 0 || from >= some.rows) continue;
        std::copy_n(&some.levels[from * some.cols], some.cols, &out.levels[(first_row + row) * out.cols]);
        copy_headers(some, from, out, first_row + row);
      }
    }
  }
};

class ReorderedColumns final : public Reordered {
 public:
  using Reordered::Reordered;

  void fill_levels(const Block& block, Levels& out, int64_t first_row) const override {
    const Levels whole = source_->read_levels({block.rows, {0, cols()}});
    const int32_t* const order = &(*order_)[block.cols.begin];
    const int64_t count = out.cols;
    for (int64_t row = 0; row < whole.rows; ++row) {
      const int8_t* const from = &whole.levels[row * whole.cols];
      int8_t* const to = &out.levels[(first_row + row) * count];
      for (int64_t col = 0; col < count; ++col) to[col] = from[order[col]];
      copy_headers(whole, row, out, first_row + row);
    }
  }
};

}  // namespace

TensorPtr with_rows_in(const IndexOrder& order, const TensorPtr& tensor) {
  if (!tensor->is_quantized()) {
    return edited(tensor, [order, tensor](const Block& block, std::vector<float>& values) {
      const std::vector<float> all = tensor->read_floats(tensor->all());
      for (int64_t row = 0; row < block.rows.size(); ++row)
        values[row] = all[(*order)[block.rows.begin + row]];
    });
  }
  StoredQuantization stored = tensor->quantization();
  stored.least_block_rows = tensor->rows();
  return std::make_shared<ReorderedRows>(order, tensor, stored);
}

TensorPtr with_columns_in(const IndexOrder& order, const TensorPtr& tensor) {
  StoredQuantization stored = tensor->quantization();
  std::vector<int32_t> groups(order->size());
  std::ranges::transform(*order, groups.begin(),
                         [&](int32_t col) { return static_cast<int32_t>(stored.group_of(col)); });
  stored.set_column_groups(std::move(groups));
  return std::make_shared<ReorderedColumns>(order, tensor, stored);
}

}  // namespace lockstep
