#include "models/layers/attention.h"

#include <fmt/core.h>

#include <cmath>
#include <numeric>

namespace lockstep {
namespace {

class Attention final : public LayerBlock {
 public:
  Attention(Builder& builder, const AttentionSpec& spec)
      : share_(builder, spec),
        in_(share_.declare_input(builder, spec)),
        kvq_(builder.activations("kvq", share_.width())) {
    output_.add(spec.out, share_.q_rows());
  }

  void forward(const Pass& pass, const AddNormArgs& norm, LinearArgs output) const override {
    const Matrix kvq = pass.rows_of(kvq_);
    pass.ops.norm_linear(pass.step, norm, in_.args(norm.out, kvq));
    const AttentionArgs attention = share_.args(pass, kvq);
    pass.ops.attention(pass.step, attention);
    output.in = attention.q;
    pass.ops.linear(output);
  }

 private:
  AttentionShare share_;
  Linear in_;
  Matrix kvq_;
};

}  // namespace

AttentionSpec AttentionSpec::sized(int64_t heads, int64_t kv_heads, int64_t head_dim) {
  return {heads, kv_heads, head_dim, 1 / std::sqrt(static_cast<float>(head_dim))};
}

BlockFacts AttentionSpec::facts() const {
  return {fmt::format("attention {} {} {} {} {} {}", heads, kv_heads, head_dim, rotary.dims(),
                      static_cast<int>(rotary.pairs), q.bias.absent()),
          CacheKind::Pages, heads, "attention heads"};
}

std::unique_ptr<LayerBlock> AttentionSpec::build(Builder& builder) const {
  return std::make_unique<Attention>(builder, *this);
}

AttentionShare::AttentionShare(Builder& builder, const AttentionSpec& spec) {
  const Range heads = builder.share(spec.heads);
  q_ = {heads.begin * spec.head_dim, heads.end * spec.head_dim};

  // The op wants equally many query heads on each KV head, but a rank's heads may cut across the groups, as
  // with fewer KV heads than ranks. So they are cut into equal runs that each use one KV head, and each run
  // gets its own copy of that.
  const int64_t group = spec.heads / spec.kv_heads;
  const int64_t run = std::gcd(group, heads.size());
  for (int64_t head = heads.begin; head < heads.end; head += run) {
    const int64_t first_row = head / group * spec.head_dim;
    if (kv_.empty() || kv_.back().end != first_row) kv_.push_back({first_row, first_row});
    kv_.back().end += spec.head_dim;
  }

  args_ = {.heads = heads.size(),
           .kv_heads = heads.size() / run,
           .head_dim = spec.head_dim,
           .scale = spec.scale,
           .rotary_dim = spec.rotary.dims(),
           .pairs = spec.rotary.pairs,
           .rotary_table = builder.rotary_table(spec.rotary)};
  pages_ = builder.reserve_pages(args_.kv_heads, spec.head_dim);
}

Linear AttentionShare::declare_input(Builder& builder, const AttentionSpec& spec, const Fused& more) const {
  Fused in;
  for (const Range rows : kv_) in.add(spec.k, rows);
  for (const Range rows : kv_) in.add(spec.v, rows);
  in.add(spec.q, q_);
  in.weights.insert(in.weights.end(), more.weights.begin(), more.weights.end());
  in.biases.insert(in.biases.end(), more.biases.begin(), more.biases.end());
  // The keys' bias is zeroed where no rotation touches it. There it adds the same to all scores of a query,
  // which softmax cancels. So training lets it drift, in Pythia to 50 times the keys' spread, and it would
  // use up a 16-bit cache's digits. It could not be left out before a norm of the keys, a cap on scores or an
  // attention sink.
  return {builder.matrix(in.weights),
          builder.floats(in.biases,
                         {.zeroed = {args_.kv_heads * args_.head_dim, args_.head_dim, args_.rotary_dim}})};
}

AttentionArgs AttentionShare::args(const Pass& pass, const Matrix& kvq) const {
  const int64_t kv_width = args_.kv_heads * args_.head_dim;
  AttentionArgs args = args_;
  args.k = kvq.columns(0, kv_width);
  args.v = kvq.columns(kv_width, kv_width);
  args.q = kvq.columns(q_column(), q_.size());
  args.cache = pages_.within(pass.caches);
  return args;
}

}  // namespace lockstep
