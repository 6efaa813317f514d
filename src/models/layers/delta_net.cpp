#include "models/layers/delta_net.h"

#include <fmt/core.h>

#include "models/layers/mamba.h"

namespace lockstep {
namespace {

class DeltaNet final : public LayerBlock {
 public:
  DeltaNet(Builder& builder, const DeltaNetSpec& spec) {
    const std::string& at = spec.prefix;
    const int64_t keys = spec.key_heads * spec.key_dim;  // The rows of q, and of k.
    const int64_t values = spec.heads * spec.value_dim;
    const Range own_heads = builder.share(spec.heads);
    const Range own_keys = builder.share(keys);
    const Range own_values = builder.share(values);

    const auto add_q_k_v = [&](Fused& fused, const Affine& from) {
      fused.add(from.part("q", 0, keys), own_keys);
      fused.add(from.part("k", keys, keys), own_keys);
      fused.add(from.part("v", 2 * keys, values), own_values);
    };
    Fused in;
    add_q_k_v(in, Affine::of(at + "in_proj_qkv", {2 * keys + values, spec.width}, false));
    in.add(Affine::of(at + "in_proj_z", {values, spec.width}, false), own_values);
    for (const char* module : {"in_proj_a", "in_proj_b"}) {
      Affine per_head = Affine::of(at + module, {spec.heads, spec.width}, false);
      // They are tiny, and an error in them stays in the state.
      per_head.weight.int4.keeps_8_bits = true;
      in.add(per_head, own_heads);
    }
    for (const Fused& part : builder.cut_by_quantization(in)) in_.parts.push_back(Linear::of(builder, part));
    Fused conv;
    add_q_k_v(conv, Affine::of(at + "conv1d", {2 * keys + values, 1, spec.taps}, false));
    conv_ = Convolution::of(builder, conv);
    scan_ = {
        .key_heads = own_keys.size() / spec.key_dim,
        .heads = own_heads.size(),
        .key_dim = spec.key_dim,
        .value_dim = spec.value_dim,
        .dt_bias = builder.floats({split_rows({at + "dt_bias", {spec.heads}}, own_heads)}, kStepBiasForm),
        .a = builder.floats({split_rows({at + "A_log", {spec.heads}}, own_heads)}, kDecayForm)};
    norm_weight_ =
        builder.floats(Segments(own_heads.size(), whole({at + "norm.weight", {spec.value_dim}})), kScaleForm);
    output_.add(Affine::of(at + "out_proj", {spec.width, values}, false), own_values);

    state_ = builder.reserve_state(own_heads.size() * state_bytes(spec.key_dim, spec.value_dim));
    convolved_ = builder.activations("delta convolved", 2 * own_keys.size() + own_values.size());
    projected_ = builder.activations("delta in", convolved_.cols + own_values.size() + 2 * own_heads.size());
    y_ = builder.activations("delta scanned", own_values.size());
  }

  void forward(const Pass& pass, const AddNormArgs& norm, LinearArgs output) const override {
    const Matrix projected = pass.rows_of(projected_);
    const Matrix convolved = pass.rows_of(convolved_);
    const int64_t keys = scan_.key_heads * scan_.key_dim;
    DeltaScanArgs scan = scan_;
    scan.q = convolved.columns(0, keys);
    scan.k = convolved.columns(keys, keys);
    scan.v = convolved.columns(2 * keys, y_.cols);
    scan.dt = projected.columns(convolved.cols + y_.cols, scan.heads);
    scan.beta = projected.columns(projected.cols - scan.heads, scan.heads);
    scan.state = state_.within(pass.caches);
    scan.out = output.in = pass.rows_of(y_);

    Ops& ops = pass.ops;
    in_.run_after_norm(ops, pass.step, norm, projected);
    conv_.apply(pass, projected.columns(0, convolved.cols), convolved);
    ops.delta_scan(pass.step, scan);
    ops.group_norm(
        {.x = scan.out, .group_width = scan.value_dim, .epsilon = norm.epsilon, .weight = norm_weight_});
    ops.gate({.x = scan.out, .gate = projected.columns(convolved.cols, y_.cols), .by_silu = true});
    ops.linear(output);
  }

 private:
  StackedLinears in_;   // Gives [q | k | v | z | dt | beta].
  Convolution conv_;    // Over [q | k | v].
  DeltaScanArgs scan_;  // What is the same in every step.
  const float* norm_weight_ = nullptr;
  CacheShare state_;
  Matrix projected_;
  Matrix convolved_;
  Matrix y_;
};

}  // namespace

BlockFacts DeltaNetSpec::facts() const {
  return {fmt::format("delta net {} {} {} {} {}", key_heads, heads, key_dim, value_dim, taps),
          CacheKind::Slots, key_heads, "key heads in its delta net"};
}

std::unique_ptr<LayerBlock> DeltaNetSpec::build(Builder& builder) const {
  return std::make_unique<DeltaNet>(builder, *this);
}

}  // namespace lockstep
