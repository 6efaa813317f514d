#include "models/residual_stream.h"

namespace lockstep {
namespace {

// Every rank has all of it: it is small, and splitting it would cost an exchange.
Linear whole_projection(Builder& builder, const Source& source) {
  return {builder.matrix({whole(source)}, Join::Stack, MatrixRole::Sensitive)};
}

}  // namespace

ResidualStream::ResidualStream(Builder& builder, const ModelSpec& spec)
    : first_stage_(builder.first_stage()),
      last_stage_(builder.last_stage()),
      kind_(spec.norm),
      epsilon_(spec.epsilon),
      first_token_(builder.share(spec.vocab).begin),
      embedding_multiplier_(spec.embedding_multiplier),
      logit_cap_(spec.logit_cap) {
  residual_ = builder.fp32_activations("residual", spec.width);
  normed_ = builder.activations("normed", spec.width);
  declare_embedding(builder, spec);
  final_norm_ = Norm::of(builder, spec.final_norm);
  if (last_stage_) declare_head(builder, spec);
}

void ResidualStream::declare_embedding(Builder& builder, const ModelSpec& spec) {
  const bool tied_here = spec.tied_head && last_stage_;
  if (first_stage_ || tied_here) {
    embedding_ =
        builder.matrix({split_rows(spec.embedding, builder.share(spec.vocab))}, Join::Stack,
                       tied_here ? MatrixRole::TiedHead : MatrixRole::Embedding, !spec.head_has_outliers);
  }
  if (!first_stage_) {
    stage_input_ = builder.fp32_activations("stage input", spec.width);
    return;
  }
  if (!spec.project_in.absent()) {
    project_in_ = whole_projection(builder, spec.project_in);
    narrow_embedded_ =
        builder.collective("narrow embedded", builder.activation_dtype(), spec.embedding.cols());
  }
  if (!spec.positions.absent()) positions_ = builder.floats({whole(spec.positions)});
  if (!spec.embedding_norm.weight.absent()) {
    embedding_norm_ = Norm::of(builder, spec.embedding_norm);
    reserve_for_norm_pending(builder);
  }
}

void ResidualStream::declare_head(Builder& builder, const ModelSpec& spec) {
  const Range tokens = builder.share(spec.vocab);
  head_.weight = spec.tied_head ? embedding_
                                : builder.matrix({split_rows(spec.head.weight, tokens)}, Join::Stack,
                                                 MatrixRole::Head, !spec.head_has_outliers);
  head_.bias = builder.floats({split_rows(spec.head.bias, tokens)});
  gathered_ = builder.outputs(builder.activation_dtype(), spec.width);
  logits_ = builder.outputs(DType::F32, tokens.size());
  if (spec.project_out.absent()) return;
  project_out_ = whole_projection(builder, spec.project_out);
  narrow_gathered_ = builder.outputs(builder.activation_dtype(), spec.project_out.rows());
}

void ResidualStream::reserve_for_norm_pending(Builder& builder) {
  delta_copy_ = builder.fp32_activations("delta copy", residual_.cols);
  normed_delta_ = builder.fp32_activations("normed delta", residual_.cols);
}

void ResidualStream::connect(Builder& builder, const BlockSpec& spec, const OutputProjection& output,
                             BlockEdges& edges) {
  const int64_t width = residual_.cols;
  if (!output.weights.empty()) edges.projection = builder.matrix(output.weights, Join::SideBySide);
  edges.bias = builder.floats(output.biases, {.join = Join::Sum});
  edges.deferred_width = output.deferred_width;
  // Outputs that still lack their norm can overflow fp16. Their sum of squares rides in one more column.
  edges.delta = output.deferred_width > 0
                    ? builder.collective("deferred delta", DType::F32, width + 1).columns(0, width)
                    : builder.collective("delta", builder.activation_dtype(), width);
  if (embedded_.cols == 0) embedded_ = edges.delta;
  edges.multiplier = spec.multiplier;
  edges.norms_residual = spec.norms_residual;
  if (spec.norm_after.weight.absent()) return;
  edges.after = Norm::of(builder, spec.norm_after);
  reserve_for_norm_pending(builder);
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

void ResidualStream::norm_pending(const Pass& pass, const Norm& norm) {
  pending_.first = true;
  pass.ops.add_norm(pass.step, add_pending(pass, delta_copy_, norm, normed_delta_));
  pending_ = {.delta = pass.rows_of(normed_delta_)};
}

void ResidualStream::begin(const Pass& pass) {
  if (!first_stage_) {
    pending_ = {.delta = pass.rows_of(stage_input_), .first = true};
    return;
  }
  const Matrix embedded = pass.rows_of(embedded_);
  const Matrix looked_up = project_in_ ? pass.rows_of(narrow_embedded_) : embedded;
  pass.ops.embed(pass.step, {.table = embedding_, .first_token = first_token_, .out = looked_up});
  if (project_in_) pass.ops.linear(project_in_->args(looked_up, embedded));
  pending_ = {.delta = embedded, .position_table = positions_, .multiplier = embedding_multiplier_};
  if (embedding_norm_) norm_pending(pass, *embedding_norm_);
  pending_.first = true;
}

void ResidualStream::add(const Pass& pass, const LayerBlock& block, const BlockEdges& edges) {
  add_to(residual_, pass, block, edges);
}

void ResidualStream::add_to(const Matrix& sum, const Pass& pass, const LayerBlock& block,
                            const BlockEdges& edges) {
  const Matrix delta = pass.rows_of(edges.delta);
  AddNormArgs norm = add_pending(pass, sum, edges.before, normed_);
  norm.replaces_residual = edges.norms_residual;
  block.forward(pass, norm, {.weight = edges.projection, .reduce = true, .out = delta});
  pending_ = {.delta = delta, .bias = edges.bias, .deferred_width = edges.deferred_width};
  if (edges.after) norm_pending(pass, *edges.after);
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
  compute_logits(pass, wanted);
}

void ResidualStream::reserve_for_wanted_rows(Builder& builder) {
  wanted_sum_ = builder.outputs(DType::F32, residual_.cols);
  wanted_pending_ = builder.outputs(DType::F32, residual_.cols);
}

void ResidualStream::end_on_wanted_rows(const Pass& pass, const LayerBlock& block, const BlockEdges& edges) {
  if (pass.step.outputs == 0) return;
  // These rows belong to no run, which ops that work on each token alone never ask.
  const Step step{.rows = pass.step.outputs, .outputs = pass.step.outputs};
  const Pass wanted{pass.ops, step, pass.caches};
  pass.ops.gather_rows(pass.step, {.in = pass.rows_of(residual_), .out = wanted.rows_of(wanted_sum_)});
  pass.ops.gather_rows(pass.step, {.in = pending_.delta, .out = wanted.rows_of(wanted_pending_)});
  pending_.delta = wanted.rows_of(wanted_pending_);
  add_to(wanted_sum_, wanted, block, edges);
  pass.ops.add_norm(step, add_pending(wanted, wanted_sum_, final_norm_, gathered_));
  compute_logits(pass, wanted.rows_of(gathered_));
}

void ResidualStream::compute_logits(const Pass& pass, Matrix normed) const {
  const int64_t outputs = pass.step.outputs;
  if (project_out_) {
    pass.ops.linear(project_out_->args(normed, narrow_gathered_.first_rows(outputs)));
    normed = narrow_gathered_.first_rows(outputs);
  }
  LinearArgs head = head_.args(normed, logits_.first_rows(outputs),
                               logit_cap_ > 0 ? Activation::SoftCap : Activation::None);
  head.cap = logit_cap_;
  pass.ops.linear(head);
}

}  // namespace lockstep
