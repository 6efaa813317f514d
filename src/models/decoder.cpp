#include "models/decoder.h"

#include <cmath>
#include <numeric>

namespace lockstep {
namespace {

// One rank's heads and MLP columns.
struct Share {
  int64_t heads = 0;
  Range q;
  std::vector<Range> kv;  // Rows of k and of v.
  int64_t kv_heads = 0;
  Range mlp;
};

Share share_of(const Builder& builder, const DecoderConfig& config) {
  const Range heads = builder.share(config.heads);
  Share share{.heads = heads.size(), .q = {heads.begin * config.head_dim, heads.end * config.head_dim}};

  // Attention wants equally many query heads on each KV head. Where a rank's heads cut across the groups, as
  // with fewer KV heads than ranks, it gets a copy of a KV head for each equal run of them.
  const int64_t group = config.heads / config.kv_heads;
  const int64_t run = std::gcd(group, heads.size());
  for (int64_t head = heads.begin; head < heads.end; head += run, ++share.kv_heads) {
    const int64_t first_row = head / group * config.head_dim;
    if (share.kv.empty() || share.kv.back().end != first_row) share.kv.push_back({first_row, first_row});
    share.kv.back().end += config.head_dim;
  }

  // Where the width allows, cuts fall between quantization groups, which also keeps rows aligned.
  const bool in_groups =
      config.mlp_width % kQuantGroup == 0 && config.mlp_width >= kQuantGroup * builder.ranks();
  const int64_t unit = in_groups ? kQuantGroup : 1;
  const Range units = builder.share(config.mlp_width / unit);
  share.mlp = {units.begin * unit, units.end * unit};
  return share;
}

struct Layer {
  int index = 0;
  Norm norm;
  Norm mlp_norm;
  Linear in;    // Gives [k | v | q], and with ParallelOneNorm [k | v | q | mlp].
  Linear up;    // Otherwise this gives mlp.
  Linear out;   // Takes q, and in both parallel forms [q | mlp]: one product and one all-reduce.
  Linear down;  // Otherwise this takes mlp.
  bool biased_heads = false;
  float scale = 0;
  int64_t page_offset = 0;
};

Layer declare_layer(Builder& builder, const DecoderConfig& config, const Share& share, int index) {
  const DecoderLayerSources& from = config.layers[index];
  Layer layer{.index = index, .norm = Norm::of(builder, from.norm)};

  Fused in;
  for (const Range rows : share.kv) in.add(from.k, rows);
  for (const Range rows : share.kv) in.add(from.v, rows);
  in.add(from.q, share.q);
  if (config.blocks == Blocks::ParallelOneNorm) in.add(from.up, share.mlp);
  layer.in.weight = builder.matrix(in.weights);
  // Where no rotation touches it, the keys' bias adds the same to all scores of a query, which softmax
  // cancels. So training lets it drift, in Pythia to 50 times the keys' spread, and it would use up a 16-bit
  // cache's digits. It could not be left out before a norm of the keys, a cap on scores or an attention sink.
  layer.in.bias = builder.floats(
      in.biases, {.zeroed = {share.kv_heads * config.head_dim, config.head_dim, config.rotary.lanes()}});
  layer.biased_heads = !(from.k.bias.absent() && from.v.bias.absent() && from.q.bias.absent());

  if (config.blocks != Blocks::ParallelOneNorm) {
    layer.mlp_norm = Norm::of(builder, from.mlp_norm);
    const bool gated = config.activation == Activation::SiluGate;
    Fused up;
    if (gated) up.add(from.gate, share.mlp);
    up.add(from.up, share.mlp);
    layer.up = Linear::of(builder, up, gated ? Join::Interleave : Join::Stack);
  }

  if (config.blocks == Blocks::Sequential) {
    layer.out = Linear::of_inputs(builder, from.attention_out, share.q);
    layer.down = Linear::of_inputs(builder, from.down, share.mlp);
  } else {
    layer.out.weight = builder.matrix(
        {split_cols(from.attention_out.weight, share.q), split_cols(from.down.weight, share.mlp)},
        Join::SideBySide);
    layer.out.bias =
        builder.floats({whole(from.attention_out.bias), whole(from.down.bias)}, {.join = Join::Sum});
  }

  layer.scale = config.scale_by_head_dim ? 1 / std::sqrt(static_cast<float>(config.head_dim)) : 1;
  if (config.scale_by_layer) layer.scale /= static_cast<float>(index + 1);
  layer.page_offset = builder.reserve_pages(share.heads, share.kv_heads, config.head_dim);
  return layer;
}

class Decoder final : public StreamModel {
 public:
  Decoder(Builder& builder, const DecoderConfig& config)
      : StreamModel({builder, config.stream}), blocks_(config.blocks), activation_(config.activation) {
    const Share share = share_of(builder, config);
    const Range own = builder.own_layers(std::ssize(config.layers));
    for (int i = own.begin; i < own.end; ++i) layers_.push_back(declare_layer(builder, config, share, i));

    const int64_t positions = builder.limits().positions;
    attention_ = {.heads = share.heads,
                  .kv_heads = share.kv_heads,
                  .head_dim = config.head_dim,
                  .rotary_dim = config.rotary.lanes(),
                  .pairs = config.rotary.pairs,
                  .rotary_table =
                      builder.table(positions * config.rotary.lanes(),
                                    [rotary = config.rotary, positions] { return rotary.table(positions); }),
                  .cache = {.stride = builder.needs().page_bytes}};
    wide_ = builder.activations((2 * share.kv_heads + share.heads) * config.head_dim + share.mlp.size());
    if (blocks_ == Blocks::Parallel) residual_copy_ = builder.fp32_activations(config.stream.width);
  }

  void forward(Ops& ops, const Step& step, const Caches& caches) override {
    const int64_t kv_width = attention_.kv_heads * attention_.head_dim;
    const int64_t q_width = attention_.heads * attention_.head_dim;
    const Matrix wide = wide_.first_rows(step.rows);
    const Matrix kvq = wide.columns(0, 2 * kv_width + q_width);
    const Matrix mlp = wide.columns(kvq.cols, wide.cols - kvq.cols);
    const Matrix q_and_mlp = wide.columns(2 * kv_width, q_width + mlp.cols);
    AttentionArgs attention = attention_;
    attention.k = wide.columns(0, kv_width);
    attention.v = wide.columns(kv_width, kv_width);
    attention.q = wide.columns(2 * kv_width, q_width);

    const auto widen = [&](const Matrix& in, const Linear& up) {
      ops.linear({.in = in,
                  .weight = up.weight,
                  .bias = up.bias,
                  .activation = activation_,
                  .out = mlp,
                  .activation_may_wait = true});
    };

    stream_.begin(ops, step);
    for (const Layer& layer : layers_) {
      ops.begin_layer(layer.index);
      const Matrix x = stream_.normalize(ops, step, layer.norm, layer.in.weight.shape);
      LinearArgs in{.in = x, .weight = layer.in.weight, .bias = layer.in.bias, .out = kvq};
      if (blocks_ == Blocks::ParallelOneNorm) {
        in.activation = activation_;
        in.activation_from = kvq.cols;
        in.out = wide;
        in.activation_may_wait = !layer.biased_heads;
      }
      ops.linear(in);
      attention.scale = layer.scale;
      attention.cache.base = caches.pages + layer.page_offset;
      ops.attention(step, attention);

      switch (blocks_) {
        case Blocks::Sequential:
          stream_.add(ops, attention.q, layer.out);
          widen(stream_.normalize(ops, step, layer.mlp_norm, layer.up.weight.shape), layer.up);
          stream_.add(ops, mlp, layer.down);
          break;
        case Blocks::Parallel:
          widen(stream_.normalize_again(ops, step, layer.mlp_norm, residual_copy_), layer.up);
          stream_.add(ops, q_and_mlp, layer.out);
          break;
        case Blocks::ParallelOneNorm: stream_.add(ops, q_and_mlp, layer.out); break;
      }
    }
    stream_.end(ops, step);
  }

 private:
  Blocks blocks_;
  Activation activation_;
  std::vector<Layer> layers_;
  AttentionArgs attention_;  // What all layers and steps have in common.
  Matrix wide_;              // [k | v | q | mlp]
  Matrix residual_copy_;
};

}  // namespace

Architecture decoder_architecture(const DecoderConfig& config) {
  Architecture architecture{
      .info = {.layers = std::ssize(config.layers),
               .max_positions = config.max_positions,
               .heads = config.heads,
               .head_dim = config.head_dim,
               .rotary_dim = config.rotary.lanes(),
               .mlp_width = config.mlp_width},
      .split_count = config.heads,
      .split_unit = "attention heads",
      .build = [config](Builder& builder) { return std::make_unique<Decoder>(builder, config); }};
  config.stream.describe(architecture);
  return architecture;
}

}  // namespace lockstep
