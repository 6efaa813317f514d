#include "models/layers/block.h"

namespace lockstep {

Norm Norm::of(Builder& builder, const Affine& source) {
  if (source.weight.absent()) return {};
  return {builder.floats({whole(source.weight)}, kScaleForm), builder.floats({whole(source.bias)})};
}

Linear Linear::of(Builder& builder, const Fused& rows, Join join) {
  return {builder.matrix(rows.weights, join), builder.floats(rows.biases, {.join = join})};
}

void StackedLinears::run_after_norm(Ops& ops, const Step& step, const AddNormArgs& norm,
                                    const Matrix& out) const {
  int64_t first = 0;
  for (const Linear& part : parts) {
    const LinearArgs args = part.args(norm.out, out.columns(first, part.weight.shape.rows));
    first == 0 ? ops.norm_linear(step, norm, args) : ops.linear(args);
    first += args.out.cols;
  }
}

void OutputProjection::add(const Affine& source, Range inputs) {
  weights.push_back(split_cols(source.weight, inputs));
  biases.push_back(whole(source.bias));
}

}  // namespace lockstep
