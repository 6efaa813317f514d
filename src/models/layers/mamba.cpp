#include "models/layers/mamba.h"

#include <fmt/core.h>

namespace lockstep {
namespace {

class Mamba final : public LayerBlock {
 public:
  Mamba(Builder& builder, const MambaSpec& spec)
      : state_size_(spec.state_size), selection_epsilon_(spec.selection_epsilon) {
    const std::string& at = spec.prefix;
    const int64_t channels = spec.channels;
    const int64_t selected = spec.dt_rank + 2 * spec.state_size;
    const Range own = builder.share(channels);

    const Affine in_proj = Affine::of(at + "in_proj", {2 * channels, spec.width}, spec.projection_bias);
    Fused in;
    in.add(in_proj.part("x", 0, channels), own);
    in.add(in_proj.part("z", channels, channels), own);
    in_ = Linear::of(builder, in);
    Fused conv;
    conv.add(Affine::of(at + "conv1d", {channels, 1, spec.taps}, spec.conv_bias), own);
    conv_ = Convolution::of(builder, conv);
    select_ = builder.matrix({split_cols({at + "x_proj.weight", {selected, channels}}, own)}, Join::Stack,
                             MatrixRole::Sensitive);
    if (spec.weights_selection) {
      const auto weight_of = [&](const char* name, int64_t size) {
        return whole({at + name + "_layernorm.weight", {size}});
      };
      dt_norm_ = builder.floats({weight_of("dt", spec.dt_rank)}, kScaleForm);
      b_and_c_norm_ = builder.floats({weight_of("b", state_size_), weight_of("c", state_size_)}, kScaleForm);
    }
    const Affine dt_proj = Affine::of(at + "dt_proj", {channels, spec.dt_rank}, true);
    scan_.dt_weight = builder.matrix({split_rows(dt_proj.weight, own)}, Join::Stack, MatrixRole::Sensitive);
    scan_.dt_bias = builder.floats({split_rows(dt_proj.bias, own)}, kStepBiasForm);
    scan_.a = builder.floats({split_rows({at + "A_log", {channels, spec.state_size}}, own)}, kDecayForm);
    scan_.d = builder.floats({split_rows({at + "D", {channels}}, own)}, kScaleForm);
    output_.add(Affine::of(at + "out_proj", {spec.width, channels}, spec.projection_bias), own);

    state_ = builder.reserve_state(state_bytes(spec.state_size, own.size()));
    projected_ = builder.activations("mamba in", 2 * own.size());
    x_ = builder.activations("mamba convolved", own.size());
    y_ = builder.activations("mamba scanned", own.size());
    selected_ = builder.collective("mamba selected", builder.activation_dtype(), selected);
  }

  void forward(const Pass& pass, const AddNormArgs& norm, LinearArgs output) const override {
    const Matrix projected = pass.rows_of(projected_);
    const Matrix selected = pass.rows_of(selected_);
    SelectiveScanArgs scan = scan_;
    scan.x = pass.rows_of(x_);
    scan.z = projected.columns(scan.x.cols, scan.x.cols);
    scan.dt_low = selected.columns(0, selected.cols - 2 * state_size_);
    const Matrix b_and_c = selected.columns(scan.dt_low.cols, 2 * state_size_);
    scan.b = b_and_c.columns(0, state_size_);
    scan.c = b_and_c.columns(state_size_, state_size_);
    scan.state = state_.within(pass.caches);
    scan.out = output.in = pass.rows_of(y_);

    Ops& ops = pass.ops;
    ops.norm_linear(pass.step, norm, in_.args(norm.out, projected));
    conv_.apply(pass, projected.columns(0, scan.x.cols), scan.x);
    ops.linear({.in = scan.x, .weight = select_, .reduce = true, .out = selected});
    if (selection_epsilon_) {
      ops.group_norm({.x = scan.dt_low,
                      .group_width = scan.dt_low.cols,
                      .epsilon = *selection_epsilon_,
                      .weight = dt_norm_});
      ops.group_norm({.x = b_and_c,
                      .group_width = state_size_,
                      .epsilon = *selection_epsilon_,
                      .weight = b_and_c_norm_});
    }
    ops.selective_scan(pass.step, scan);
    ops.linear(output);
  }

 private:
  int64_t state_size_;
  std::optional<float> selection_epsilon_;
  const float* dt_norm_ = nullptr;
  const float* b_and_c_norm_ = nullptr;
  Linear in_;  // Gives [x | z].
  Convolution conv_;
  PackedMatrix select_;     // Gives [dt | B | C], summed over ranks.
  SelectiveScanArgs scan_;  // Only its weights.
  CacheShare state_;
  Matrix projected_;
  Matrix x_;
  Matrix y_;
  Matrix selected_;
};

}  // namespace

BlockFacts MambaSpec::facts() const {
  return {
      fmt::format("mamba {} {} {} {} {}", channels, state_size, taps, dt_rank, selection_epsilon.has_value()),
      CacheKind::Slots, channels, "channels"};
}

std::unique_ptr<LayerBlock> MambaSpec::build(Builder& builder) const {
  return std::make_unique<Mamba>(builder, *this);
}

Convolution Convolution::of(Builder& builder, const Fused& channels) {
  const MatrixShape shape = joined_shape(channels.weights, Join::Stack);
  return {.weight = builder.floats(channels.weights, {.transposed = true, .random_spread = 0.5F}),
          .bias = builder.floats(channels.biases),
          .taps = shape.cols,
          .window = builder.reserve_state(state_bytes(shape.cols - 1, shape.rows))};
}

void Convolution::apply(const Pass& pass, const Matrix& in, const Matrix& out) const {
  pass.ops.causal_conv(pass.step, {in, weight, bias, taps, window.within(pass.caches), out});
}

}  // namespace lockstep
