#include "models/weights.h"

#include "checkpoint/views.h"

namespace lockstep {

int64_t Source::rows() const { return part.name.empty() ? shape[transposed ? 1 : 0] : part.rows; }

int64_t Source::cols() const {
  if (transposed) return shape[0];
  int64_t cols = 1;
  for (size_t axis = 1; axis < shape.size(); ++axis) cols *= shape[axis];
  return cols;
}

TensorPtr rows_of_part(const TensorPtr& tensor, const Source::Part& part) {
  if (part.name.empty()) return tensor;
  std::vector<TensorPtr> runs;
  for (int64_t run = 0; run < part.rows / part.run; ++run) {
    const int64_t first = part.first + run * part.period;
    runs.push_back(sliced(tensor, Axis::Rows, {first, first + part.run}));
  }
  return joined(runs, Axis::Rows);
}

Affine Affine::of(const std::string& module, const Shape& shape, bool has_bias) {
  return {{module + ".weight", shape}, {has_bias ? module + ".bias" : "", {shape[0]}}};
}

Affine Affine::stored_transposed() const {
  return {{weight.tensor, {weight.shape[1], weight.shape[0]}, true}, bias};
}

Affine Affine::part(const std::string& name, int64_t first, int64_t rows) const {
  return part({name, first, rows, rows, rows});
}

Affine Affine::part(const Source::Part& part) const {
  Affine layer = *this;
  layer.weight.part = layer.bias.part = part;
  return layer;
}

Segment whole(const Source& source) { return split_rows(source, {0, source.rows()}); }

Segment split_rows(const Source& source, Range rows) { return {source, {rows, {0, source.cols()}}}; }

Segment split_cols(const Source& source, Range cols) { return {source, {{0, source.rows()}, cols}}; }

void Fused::add(const Affine& layer, Range rows) {
  weights.push_back(split_rows(layer.weight, rows));
  biases.push_back(split_rows(layer.bias, rows));
}

MatrixShape joined_shape(const Segments& segments, Join join) {
  MatrixShape shape{segments.front().block.rows.size(), segments.front().block.cols.size()};
  for (size_t i = 1; i < segments.size(); ++i) {
    if (join == Join::Stack || join == Join::Interleave) shape.rows += segments[i].block.rows.size();
    if (join == Join::SideBySide) shape.cols += segments[i].block.cols.size();
  }
  return shape;
}

}  // namespace lockstep
