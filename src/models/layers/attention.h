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
  int64_t window = 0;   // As in AttentionArgs.
  float score_cap = 0;  // Likewise.
  Alibi alibi;          // Optional.
  // Optional, both or neither: the weights, [head_dim], of an RMS norm of each head before it rotates.
  Source q_norm;
  Source k_norm;
  Source sinks;  // Optional, [heads]: see AttentionArgs.
  Affine gate;   // Optional, and as large as `q`: the sigmoid of its outputs multiplies the heads' results.

  // With the usual scale, 1 / sqrt(head_dim).
  static AttentionSpec sized(int64_t heads, int64_t kv_heads, int64_t head_dim);
  // These two take q, k and v from one tensor. In the first it holds all of q, then all of k, then all of v.
  // In the second it holds, for each KV head in turn, its queries, its key and its value.
  void split_in_order(const Affine& qkv);
  void split_by_kv_head(const Affine& qkv);

  int64_t q_width() const { return heads * head_dim; }
  int64_t kv_width() const { return kv_heads * head_dim; }
  int64_t qkv_width() const { return q_width() + 2 * kv_width(); }
  CacheKind cache() const { return window > 0 ? CacheKind::Window : CacheKind::Pages; }
  Range heads_of(int rank, int ranks) const;  // Query heads. The last rank has a largest share.
  BlockFacts facts() const;
  std::unique_ptr<LayerBlock> build(Builder& builder) const;
};

// One rank's heads of one layer, with their pages. One product gives their columns, as [v | k | q].
class AttentionShare {
 public:
  AttentionShare(Builder& builder, const AttentionSpec& spec);

  int64_t width() const { return q_column() + q_.size(); }
  int64_t k_column() const { return args_.kv_heads * args_.head_dim; }
  int64_t q_column() const { return 2 * k_column(); }
  Range q_rows() const { return q_; }  // Of spec.q, and so the inputs of spec.out.

  Fused input_rows(const AttentionSpec& spec) const;
  // Declares that product. `rows` are input_rows(), and perhaps more after them.
  StackedLinears declare_input(Builder& builder, const AttentionSpec& spec, const Fused& rows) const;
  // Declares the norms' weights for the columns [k | q]. Null if there are none.
  const float* declare_norms(Builder& builder, const AttentionSpec& spec) const;
  AttentionArgs args(const Pass& pass, const Matrix& vkq) const;

 private:
  Range q_;
  std::vector<Range> kv_;  // Rows of k and of v.
  AttentionArgs args_;
  CacheShare pages_;
};

}  // namespace lockstep
