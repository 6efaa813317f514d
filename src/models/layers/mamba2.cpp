#include <fmt/core.h>

#include "models/layers/mamba.h"

namespace lockstep {
namespace {

class Mamba2 final : public LayerBlock {
 public:
  Mamba2(Builder& builder, const Mamba2Spec& spec) {
    const std::string& at = spec.prefix;
    const int64_t channels = spec.channels;
    const int64_t head_dim = channels / spec.heads;
    const int64_t per_group = spec.heads / spec.groups;
    const int64_t states = spec.groups * spec.state_size;  // The rows of B, and of C.
    const int64_t convolved = channels + 2 * states;
    const Range own_heads = builder.share(spec.heads);
    const Range own_channels{own_heads.begin * head_dim, own_heads.end * head_dim};
    const Range own_states{own_heads.begin / per_group * spec.state_size,
                           ceil_div(own_heads.end, per_group) * spec.state_size};

    const auto add_x_b_c = [&](Fused& fused, const Affine& from, int64_t first) {
      fused.add(from.part("x", first, channels), own_channels);
      fused.add(from.part("B", first + channels, states), own_states);
      fused.add(from.part("C", first + channels + states, states), own_states);
    };
    const Affine in_proj =
        Affine::of(at + "in_proj", {channels + convolved + spec.heads, spec.width}, spec.projection_bias);
    Fused in;
    in.add(in_proj.part("z", 0, channels), own_channels);
    add_x_b_c(in, in_proj, channels);
    in.add(in_proj.part("dt", channels + convolved, spec.heads), own_heads);
    in_ = Linear::of(builder, in);
    Fused conv;
    add_x_b_c(conv, Affine::of(at + "conv1d", {convolved, 1, spec.taps}, spec.conv_bias), 0);
    conv_ = Convolution::of(builder, conv);
    const auto per_head = [&](const char* name, const FloatForm& form) {
      return builder.floats({split_rows({at + name, {spec.heads}}, own_heads)}, form);
    };
    scan_ = {.heads = own_heads.size(),
             .head_dim = head_dim,
             .state_size = spec.state_size,
             .heads_per_group = per_group,
             .head_offset = own_heads.begin % per_group,
             .dt_bias = per_head("dt_bias", kStepBiasForm),
             .dt_min = spec.dt_min,
             .dt_max = spec.dt_max,
             .a = per_head("A_log", kDecayForm),
             .d = per_head("D", kScaleForm)};
    gate_norm_ = {
        .group_width = channels / spec.groups,
        .weight = builder.floats({split_rows({at + "norm.weight", {channels}}, own_channels)}, kScaleForm)};
    output_.add(Affine::of(at + "out_proj", {spec.width, channels}, spec.projection_bias), own_channels);

    // A group that spans ranks needs their sum of squares. If it is the only one, its norm is one factor for
    // each token, which can wait until after out_proj's all-reduce.
    if (own_heads.size() % per_group != 0 && spec.groups == 1) {
      gate_norm_.scope = GroupNormScope::Deferred;
      output_.deferred_width = channels;
    } else if (own_heads.size() % per_group != 0) {
      gate_norm_.scope = GroupNormScope::AllRanks;
      gate_norm_.first_column = own_channels.begin;
      gate_norm_.sums = builder.collective("group sums", DType::F32, spec.groups);
    }

    state_ = builder.reserve_state(own_heads.size() * state_bytes(spec.state_size, head_dim));
    convolved_ = builder.activations("mamba convolved", own_channels.size() + 2 * own_states.size());
    projected_ = builder.activations("mamba in", own_channels.size() + convolved_.cols + own_heads.size());
    y_ = builder.activations("mamba scanned", own_channels.size());
  }

  void forward(const Pass& pass, const AddNormArgs& norm, LinearArgs output) const override {
    const Matrix projected = pass.rows_of(projected_);
    const Matrix convolved = pass.rows_of(convolved_);
    const int64_t channels = y_.cols;
    const int64_t states = (convolved.cols - channels) / 2;
    SsdScanArgs scan = scan_;
    scan.x = convolved.columns(0, channels);
    scan.z = projected.columns(0, channels);
    scan.dt = projected.columns(channels + convolved.cols, scan.heads);
    scan.b = convolved.columns(channels, states);
    scan.c = convolved.columns(channels + states, states);
    scan.state = state_.within(pass.caches);
    GroupNormArgs gate_norm = gate_norm_;
    gate_norm.x = scan.out = output.in = pass.rows_of(y_);
    gate_norm.epsilon = norm.epsilon;
    gate_norm.sums =
        output_.deferred_width > 0 ? output.out.columns(output.out.cols, 1) : pass.rows_of(gate_norm_.sums);

    pass.ops.norm_linear(pass.step, norm, in_.args(norm.out, projected));
    conv_.apply(pass, projected.columns(channels, convolved.cols), convolved);
    pass.ops.ssd_scan(pass.step, scan);
    pass.ops.group_norm(gate_norm);
    pass.ops.linear(output);
  }

 private:
  Linear in_;         // Gives [z | x | B | C | dt].
  Convolution conv_;  // Over [x | B | C].
  // These two hold what is the same in every step.
  SsdScanArgs scan_;
  GroupNormArgs gate_norm_;
  CacheShare state_;
  Matrix projected_;
  Matrix convolved_;
  Matrix y_;
};

}  // namespace

BlockFacts Mamba2Spec::facts() const {
  return {fmt::format("mamba2 {} {} {} {} {}", channels, state_size, taps, heads, groups), CacheKind::Slots,
          heads, "Mamba-2 heads"};
}

std::unique_ptr<LayerBlock> Mamba2Spec::build(Builder& builder) const {
  return std::make_unique<Mamba2>(builder, *this);
}

}  // namespace lockstep
