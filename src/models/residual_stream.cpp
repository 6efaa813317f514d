#include "models/residual_stream.h"

namespace lockstep {

ResidualStream::ResidualStream(Builder& builder, const ModelSpec& spec)
    : first_stage_(builder.first_stage()),
      last_stage_(builder.last_stage()),
      kind_(spec.norm),
      epsilon_(spec.epsilon),
      first_token_(builder.share(spec.vocab).begin) {
  const Range tokens = builder.share(spec.vocab);
  const bool tied_here = spec.tied_head && last_stage_;
  if (first_stage_ || tied_here) {
    embedding_ =
        builder.matrix({split_rows(spec.embedding, tokens)}, Join::Stack,
                       tied_here ? MatrixRole::TiedHead : MatrixRole::Embedding, !spec.head_has_outliers);
  }
  if (first_stage_ && !spec.positions.absent()) positions_ = builder.floats({whole(spec.positions)});
  if (!first_stage_) stage_input_ = builder.fp32_activations("stage input", spec.width);
  final_norm_ = Norm::of(builder, spec.final_norm);
  if (last_stage_) {
    head_.weight = tied_here ? embedding_
                             : builder.matrix({split_rows(spec.head.weight, tokens)}, Join::Stack,
                                              MatrixRole::Head, !spec.head_has_outliers);
    head_.bias = builder.floats({split_rows(spec.head.bias, tokens)});
    gathered_ = builder.outputs(builder.activation_dtype(), spec.width);
    logits_ = builder.outputs(DType::F32, tokens.size());
  }

  residual_ = builder.fp32_activations("residual", spec.width);
  normed_ = builder.activations("normed", spec.width);
}

void ResidualStream::connect(Builder& builder, const BlockSpec& spec, const OutputProjection& output,
                             BlockEdges& edges) {
  const int64_t width = residual_.cols;
  edges.projection = builder.matrix(output.weights, Join::SideBySide);
  edges.bias = builder.floats(output.biases, {.join = Join::Sum});
  edges.deferred_width = output.deferred_width;
  // Outputs that still lack their norm can overflow fp16. Their sum of squares rides in one more column.
  edges.delta = output.deferred_width > 0
                    ? builder.collective("deferred delta", DType::F32, width + 1).columns(0, width)
                    : builder.collective("delta", builder.activation_dtype(), width);
  if (embedded_.cols == 0) embedded_ = edges.delta;
  edges.multiplier = spec.multiplier;
  if (spec.norm_after.weight.absent()) return;
  edges.after = Norm::of(builder, spec.norm_after);
  delta_copy_ = builder.fp32_activations("delta copy", width);
  normed_delta_ = builder.activations("normed delta", width);
}

AddNormArgs ResidualStream::add_pending(const Pass& pass, const Matrix& sum, const Norm& norm,
                                        const Matrix& out) const {
  AddNormArgs args = pending_;
  args.residual = pass.rows_of(sum);
  args.kind = kind_;
  args.epsilon = epsilon_;
  args.weight = norm.weight;
  args.norm_bias = norm.bias;
  args.out = pass.rows_of(out);
  return args;
}

void ResidualStream::begin(const Pass& pass) {
  if (!first_stage_) {
    pending_ = {.delta = pass.rows_of(stage_input_), .first = true};
    return;
  }
  pending_ = {.delta = pass.rows_of(embedded_), .position_table = positions_, .first = true};
  pass.ops.embed(pass.step, {.table = embedding_, .first_token = first_token_, .out = pending_.delta});
}

void ResidualStream::add(const Pass& pass, const LayerBlock& block, const BlockEdges& edges) {
  const Matrix delta = pass.rows_of(edges.delta);
  block.forward(pass, add_pending(pass, residual_, edges.before, normed_),
                {.weight = edges.projection, .reduce = true, .out = delta});
  pending_ = {.delta = delta, .bias = edges.bias, .deferred_width = edges.deferred_width};
  if (edges.after) {
    pending_.first = true;  // This norm is of the block's output alone.
    pass.ops.add_norm(pass.step, add_pending(pass, delta_copy_, *edges.after, normed_delta_));
    pending_ = {.delta = pass.rows_of(normed_delta_)};
  }
  pending_.multiplier = edges.multiplier;
}

void ResidualStream::end(const Pass& pass) {
  const int64_t outputs = pass.step.outputs;
  if (last_stage_ && outputs == 0) return;
  // An earlier stage wants only this op's addition.
  pass.ops.add_norm(pass.step, add_pending(pass, residual_, final_norm_, normed_));
  if (!last_stage_) return;
  const Matrix wanted = gathered_.first_rows(outputs);
  pass.ops.gather_rows(pass.step, {.in = pass.rows_of(normed_), .out = wanted});
  pass.ops.linear(head_.args(wanted, logits_.first_rows(outputs)));
}

}  // namespace lockstep
