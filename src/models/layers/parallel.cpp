#include "models/layers/parallel.h"

#include "core/error.h"

namespace lockstep {
namespace {

class Parallel final : public LayerBlock {
 public:
  Parallel(Builder& builder, const AttentionSpec& attention, const Affine& mlp_norm, const MlpSpec& mlp)
      : heads_(builder, attention), activation_(mlp.activation) {
    if (!attention.k_norm.absent()) fail("internal error: a parallel block has no norms of its heads");
    const Range columns = mlp.own_columns(builder);
    Fused rows = heads_.input_rows(attention);
    if (mlp_norm.weight.absent()) {
      if (is_gate(activation_)) fail("internal error: a gated MLP in parallel needs its own norm");
      Fused all = rows;
      all.add(mlp.up, columns);
      if (builder.cut_by_quantization(all).size() == 1) rows = all;
      is_fused_ = rows.weights.size() == all.weights.size();
      biased_heads_ = !(attention.k.bias.absent() && attention.v.bias.absent() && attention.q.bias.absent());
    }
    in_ = heads_.declare_input(builder, attention, rows);
    mlp_norm_ = Norm::of(builder, mlp_norm);
    if (!is_fused_) up_ = mlp.declare_up(builder);
    if (!mlp_norm.weight.absent())
      residual_copy_ = builder.fp32_activations("residual copy", mlp.up.weight.cols());
    wide_ = builder.activations("vkq and mlp", heads_.width() + columns.size());
    output_.add(attention.out, heads_.q_rows());
    output_.add(mlp.down, columns);
  }

  void forward(const Pass& pass, const AddNormArgs& norm, LinearArgs output) const override {
    const Matrix wide = pass.rows_of(wide_);
    const Matrix vkq = wide.columns(0, heads_.width());
    const AttentionArgs attention = heads_.args(pass, vkq);
    output.in = wide.columns(heads_.q_column(), wide.cols - heads_.q_column());
    if (is_fused_) {
      LinearArgs in = in_.parts.front().args(norm.out, wide, activation_);
      in.activation_from = vkq.cols;
      in.bias_from = biased_heads_ ? 0 : vkq.cols;
      return pass.ops.norm_mlp(pass.step, {norm, in, attention, output});
    }
    in_.run_after_norm(pass.ops, pass.step, norm, vkq);
    pass.ops.attention(pass.step, attention);
    const LinearArgs up = up_.args(norm.out, wide.columns(vkq.cols, wide.cols - vkq.cols), activation_);
    if (residual_copy_.cols == 0) {
      pass.ops.linear(up);
      return pass.ops.linear(output);
    }
    // The MLP's own norm of the same residual. add_norm always writes a residual, so it gets a scratch one.
    const AddNormArgs again{.delta = norm.residual,
                            .first = true,
                            .residual = pass.rows_of(residual_copy_),
                            .kind = norm.kind,
                            .epsilon = norm.epsilon,
                            .weight = mlp_norm_.weight,
                            .norm_bias = mlp_norm_.bias,
                            .out = norm.out};
    pass.ops.norm_mlp(pass.step, {.norm = again, .up = up, .down = output});
  }

 private:
  AttentionShare heads_;
  Activation activation_;
  StackedLinears in_;
  bool is_fused_ = false;  // in_ is one product, which gives the MLP's columns too.
  bool biased_heads_ = false;
  Norm mlp_norm_;
  Linear up_;             // Unless is_fused_.
  Matrix residual_copy_;  // Only if the MLP has a norm of its own.
  Matrix wide_;           // [v | k | q | mlp]
};

}  // namespace

std::unique_ptr<LayerBlock> build_parallel(Builder& builder, const AttentionSpec& attention,
                                           const Affine& mlp_norm, const MlpSpec& mlp) {
  return std::make_unique<Parallel>(builder, attention, mlp_norm, mlp);
}

}  // namespace lockstep
