#pragma once

#include "models/spec.h"

namespace lockstep {

// The norms and the output projection that connect a block to the residual stream, on one rank.
struct BlockEdges {
  Norm before;
  PackedMatrix projection;
  const float* bias = nullptr;
  int64_t deferred_width = 0;
  Matrix delta;  // The projection's output.
  std::optional<Norm> after;
  float multiplier = 1;
  bool norms_residual = false;
};

// The fp32 sum that runs from the embedding to the head. A block's output is not added at once: the next norm
// does that, in the same op.
class ResidualStream {
 public:
  ResidualStream(Builder& builder, const ModelSpec& spec);

  // Declares all of `edges` but the norm before.
  void connect(Builder& builder, const BlockSpec& spec, const OutputProjection& output, BlockEdges& edges);

  void begin(const Pass& pass);  // From the tokens, or from the previous pipeline stage.
  void add(const Pass& pass, const LayerBlock& block, const BlockEdges& edges);
  void end(const Pass& pass);  // With the logits, or with the sum for the next stage.

  // In place of add() and end(), for a last block that works on each token alone. It runs on only the rows
  // whose logits are wanted, which in a prompt are few. The block before must have no deferred norm.
  void reserve_for_wanted_rows(Builder& builder);
  void end_on_wanted_rows(const Pass& pass, const LayerBlock& block, const BlockEdges& edges);

  const Matrix& logits() const { return logits_; }
  const Matrix& stage_input() const { return stage_input_; }
  const Matrix& sum() const { return residual_; }

 private:
  // The op that adds pending_ to `sum`, and writes the norm of that to `out`.
  AddNormArgs add_pending(const Pass& pass, const Matrix& sum, const Norm& norm, const Matrix& out) const;
  void add_to(const Matrix& sum, const Pass& pass, const LayerBlock& block, const BlockEdges& edges);
  void compute_logits(const Pass& pass, Matrix normed) const;
  // Replaces pending_ by its norm, which is of that alone, and not of the sum.
  void norm_pending(const Pass& pass, const Norm& norm);
  void reserve_for_norm_pending(Builder& builder);
  void declare_embedding(Builder& builder, const ModelSpec& spec);
  void declare_head(Builder& builder, const ModelSpec& spec);

  bool first_stage_;
  bool last_stage_;
  NormKind kind_;
  float epsilon_;
  int64_t first_token_;
  PackedMatrix embedding_;
  std::optional<Linear> project_in_;
  float embedding_multiplier_;
  const float* positions_ = nullptr;
  std::optional<Norm> embedding_norm_;
  Norm final_norm_;
  std::optional<Linear> project_out_;
  Linear head_;
  float logit_cap_;

  Matrix stage_input_;
  Matrix embedded_;         // The embedding's output. It borrows the first block's delta.
  Matrix narrow_embedded_;  // Before project_in_.
  Matrix residual_;
  Matrix normed_;
  // For norm_pending(): its input and its result. Both are fp32, as the sum is.
  Matrix delta_copy_;
  Matrix normed_delta_;
  Matrix gathered_;
  Matrix narrow_gathered_;  // After project_out_.
  Matrix wanted_sum_;
  Matrix wanted_pending_;
  Matrix logits_;
  AddNormArgs pending_;  // What the next norm must add.
};

}  // namespace lockstep
