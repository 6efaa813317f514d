#pragma once

#include "models/weights.h"

namespace lockstep {

// A weight is joined from blocks of stored tensors, and loaded a range of rows at a time. This says where one
// block goes in the buffer for that range: from (row, col) on, in every row_step-th row.
struct Placement {
  const Segment* segment;
  TensorPtr tensor;
  Block block;
  int64_t row;
  int64_t row_step;
  int64_t col;

  Matrix within(const Matrix& out) const {
    return {out.columns(col, 0).row(row), out.dtype, block.rows.size(), block.cols.size(),
            out.stride * row_step};
  }
};

// The blocks that make up `rows` of the weight. With Join::Interleave, both ends of `rows` must be even.
std::vector<Placement> place(const Weight& weight, const TensorMap& sources, Range rows);

}  // namespace lockstep
