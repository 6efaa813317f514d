#include "models/layers/attention.h"

#include <fmt/core.h>

#include <cmath>
#include <numeric>

namespace lockstep {
namespace {

Fused rows_with_gate(const AttentionShare& share, const AttentionSpec& spec) {
  Fused rows = share.input_rows(spec);
  if (!spec.gate.weight.absent()) rows.add(spec.gate, share.q_rows());
  return rows;
}

class Attention final : public LayerBlock {
 public:
  Attention(Builder& builder, const AttentionSpec& spec)
      : share_(builder, spec),
        in_(share_.declare_input(builder, spec, rows_with_gate(share_, spec))),
        head_norms_(share_.declare_norms(builder, spec)),
        vkq_(builder.activations("vkq",
                                 share_.width() + (spec.gate.weight.absent() ? 0 : share_.q_rows().size()))) {
    output_.add(spec.out, share_.q_rows());
  }

  void forward(const Pass& pass, const AddNormArgs& norm, LinearArgs output) const override {
    const Matrix vkq = pass.rows_of(vkq_);
    in_.run_after_norm(pass.ops, pass.step, norm, vkq);
    const AttentionArgs attention = share_.args(pass, vkq);
    if (head_norms_ != nullptr) {
      pass.ops.group_norm({.x = vkq.columns(share_.k_column(), share_.width() - share_.k_column()),
                           .group_width = attention.head_dim,
                           .epsilon = norm.epsilon,
                           .weight = head_norms_});
    }
    pass.ops.attention(pass.step, attention);
    if (vkq.cols > share_.width())
      pass.ops.gate({attention.q, vkq.columns(share_.width(), attention.q.cols)});
    output.in = attention.q;
    pass.ops.linear(output);
  }

 private:
  AttentionShare share_;
  StackedLinears in_;
  const float* head_norms_;
  Matrix vkq_;  // And after those, any gate.
};

}  // namespace

AttentionSpec AttentionSpec::sized(int64_t heads, int64_t kv_heads, int64_t head_dim) {
  return {heads, kv_heads, head_dim, 1 / std::sqrt(static_cast<float>(head_dim))};
}

void AttentionSpec::split_in_order(const Affine& qkv) {
  q = qkv.part("q", 0, q_width());
  k = qkv.part("k", q_width(), kv_width());
  v = qkv.part("v", q_width() + kv_width(), kv_width());
}

void AttentionSpec::split_by_kv_head(const Affine& qkv) {
  const int64_t queries = heads / kv_heads * head_dim;
  const int64_t period = queries + 2 * head_dim;
  q = qkv.part({"q", 0, q_width(), queries, period});
  k = qkv.part({"k", queries, kv_width(), head_dim, period});
  v = qkv.part({"v", queries + head_dim, kv_width(), head_dim, period});
}

// With one KV head, every rank has a copy of it, whatever its share of the queries. So Falcon-7B's 71 heads
// can be split. With more, unequal shares are made of whole KV heads: SmolLM2's 15 heads on 5 go 6 and 9.
// Shares of 7 and 8 would each need a copy of a KV head for every query head (see AttentionShare).
Range AttentionSpec::heads_of(int rank, int ranks) const {
  if (heads % ranks == 0 || kv_heads == 1) return split_evenly(heads, ranks, rank);
  const Range groups = split_evenly(kv_heads, ranks, rank);
  return {groups.begin * (heads / kv_heads), groups.end * (heads / kv_heads)};
}

BlockFacts AttentionSpec::facts() const {
  return {fmt::format("attention {} {} {} {} {} {} {} {} {} {} {} {}", heads, kv_heads, head_dim,
                      rotary.dims(), static_cast<int>(rotary.pairs), q.bias.absent(), window, score_cap,
                      alibi.slopes.size(), q_norm.absent(), sinks.absent(), gate.weight.absent()),
          cache(), heads, "attention heads", kv_heads == 1 ? heads : kv_heads};
}

std::unique_ptr<LayerBlock> AttentionSpec::build(Builder& builder) const {
  return std::make_unique<Attention>(builder, *this);
}

AttentionShare::AttentionShare(Builder& builder, const AttentionSpec& spec) {
  const Range heads = spec.heads_of(builder.layout().rank, builder.ranks());
  q_ = {heads.begin * spec.head_dim, heads.end * spec.head_dim};

  // The op wants equally many query heads on each KV head, but a rank's heads may cut across the groups, as
  // with fewer KV heads than ranks. So they are cut into equal runs that each use one KV head, and each run
  // gets its own copy of that.
  const int64_t group = spec.heads / spec.kv_heads;
  const int64_t run = spec.kv_heads == 1 ? heads.size() : std::gcd(group, heads.size());
  for (int64_t head = heads.begin; head < heads.end; head += run) {
    const int64_t first_row = head / group * spec.head_dim;
    if (kv_.empty() || kv_.back().end != first_row) kv_.push_back({first_row, first_row});
    kv_.back().end += spec.head_dim;
  }

  const Rotary& rotary = spec.rotary;
  const int64_t positions = builder.layout().limits.positions;
  const bool may_be_long = rotary.short_length > 0 && positions > rotary.short_length;
  args_ = {
      .heads = heads.size(),
      .kv_heads = heads.size() / run,
      .head_dim = spec.head_dim,
      .scale = spec.scale,
      .rotary_dim = rotary.dims(),
      .pairs = rotary.pairs,
      .rotary_table = builder.position_table(rotary.waves, may_be_long ? rotary.short_length : positions),
      .long_rotary_table = builder.position_table(rotary.long_waves, may_be_long ? positions : 0),
      .window = spec.window,
      .score_cap = spec.score_cap,
      .key_bias = builder.position_table(spec.alibi.of_heads(heads), positions),
      .key_bias_stride = positions};
  if (!spec.sinks.absent())
    args_.sinks = builder.floats({split_rows(spec.sinks, heads)}, {.random_spread = 2});
  pages_ = builder.reserve_pages(spec.cache(), args_.kv_heads, spec.head_dim);
}

Fused AttentionShare::input_rows(const AttentionSpec& spec) const {
  Fused in;
  for (const Range rows : kv_) in.add(spec.v, rows);
  for (const Range rows : kv_) in.add(spec.k, rows);
  in.add(spec.q, q_);
  return in;
}

StackedLinears AttentionShare::declare_input(Builder& builder, const AttentionSpec& spec,
                                             const Fused& rows) const {
  // The keys' bias is zeroed where no rotation touches it. There it adds the same to all scores of a query,
  // which softmax cancels. So training lets it drift, in Pythia to 50 times the keys' spread, and it would
  // use up a 16-bit cache's digits. Before a norm of the keys, a cap on scores or a sink, it does count.
  const bool cancels = spec.k_norm.absent() && spec.score_cap == 0 && spec.sinks.absent();
  Range zeroed = cancels ? Range{k_column(), q_column()} : Range{};
  StackedLinears input;
  for (const Fused& part : builder.cut_by_quantization(rows)) {
    input.parts.push_back(
        {builder.matrix(part.weights),
         builder.floats(part.biases, {.zeroed = {zeroed, args_.head_dim, args_.rotary_dim}})});
    const int64_t done = input.parts.back().weight.shape.rows;
    zeroed = {zeroed.begin - done, zeroed.end - done};
  }
  return input;
}

const float* AttentionShare::declare_norms(Builder& builder, const AttentionSpec& spec) const {
  if (spec.k_norm.absent()) return nullptr;
  Segments heads(args_.kv_heads, whole(spec.k_norm));
  heads.insert(heads.end(), args_.heads, whole(spec.q_norm));
  return builder.floats(heads, kScaleForm);
}

AttentionArgs AttentionShare::args(const Pass& pass, const Matrix& vkq) const {
  AttentionArgs args = args_;
  args.v = vkq.columns(0, k_column());
  args.k = vkq.columns(k_column(), k_column());
  args.q = vkq.columns(q_column(), q_.size());
  args.cache = pages_.within(pass.caches);
  return args;
}

}  // namespace lockstep
