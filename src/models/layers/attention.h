#pragma once

#include "models/layers/block.h"

namespace lockstep {

struct AttentionSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;  // Divides `heads`.
  int64_t head_dim = 0;
  float scale = 0;  // Of the scores.
  Rotary rotary;
  Affine q;
  Affine k;
  Affine v;
  Affine out;

  // With the usual scale, 1 / sqrt(head_dim).
  static AttentionSpec sized(int64_t heads, int64_t kv_heads, int64_t head_dim);
  BlockFacts facts() const;
  std::unique_ptr<LayerBlock> build(Builder& builder) const;
};

// One rank's heads of one layer, with their pages. One product gives their columns, as [k | v | q].
class AttentionShare {
 public:
  AttentionShare(Builder& builder, const AttentionSpec& spec);

  int64_t width() const { return q_column() + q_.size(); }
  int64_t q_column() const { return 2 * args_.kv_heads * args_.head_dim; }
  Range q_rows() const { return q_; }  // Of spec.q, and so the inputs of spec.out.

  // Declares that product, with the rows of `more` after its own.
  Linear declare_input(Builder& builder, const AttentionSpec& spec, const Fused& more = {}) const;
  AttentionArgs args(const Pass& pass, const Matrix& kvq) const;

 private:
  Range q_;
  std::vector<Range> kv_;  // Rows of k and of v.
  AttentionArgs args_;
  CacheShare pages_;
};

}  // namespace lockstep
