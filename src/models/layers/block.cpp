#include "models/layers/block.h"

namespace lockstep {

Norm Norm::of(Builder& builder, const Affine& source) {
  if (source.weight.absent()) return {};
  return {builder.floats({whole(source.weight)}, kScaleForm), builder.floats({whole(source.bias)})};
}

Linear Linear::of(Builder& builder, const Fused& rows, Join join) {
  return {builder.matrix(rows.weights, join), builder.floats(rows.biases, {.join = join})};
}

void OutputProjection::add(const Affine& source, Range inputs) {
  weights.push_back(split_cols(source.weight, inputs));
  biases.push_back(whole(source.bias));
}

}  // namespace lockstep
