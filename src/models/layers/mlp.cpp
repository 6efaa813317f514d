#include "models/layers/mlp.h"

#include <fmt/core.h>

namespace lockstep {
namespace {

class Mlp final : public LayerBlock {
 public:
  Mlp(Builder& builder, const MlpSpec& spec)
      : activation_(spec.activation),
        up_(spec.declare_up(builder)),
        hidden_(builder.activations("mlp", spec.own_columns(builder).size())) {
    output_.add(spec.down, spec.own_columns(builder));
  }

  void forward(const Pass& pass, const AddNormArgs& norm, LinearArgs output) const override {
    output.in = pass.rows_of(hidden_);
    pass.ops.norm_mlp(pass.step,
                      {.norm = norm, .up = up_.args(norm.out, output.in, activation_), .down = output});
  }

 private:
  Activation activation_;
  Linear up_;
  Matrix hidden_;
};

}  // namespace

BlockFacts MlpSpec::facts() const {
  return {fmt::format("mlp {} {} {}", width, static_cast<int>(activation), up.bias.absent()), std::nullopt,
          width, "MLP columns", false};
}

std::unique_ptr<LayerBlock> MlpSpec::build(Builder& builder) const {
  return std::make_unique<Mlp>(builder, *this);
}

// Where the width allows, cuts fall between quantization groups, which also keeps rows aligned.
Range MlpSpec::own_columns(const Builder& builder) const {
  const auto fits = [&](int64_t unit) { return width % unit == 0 && width >= unit * builder.ranks(); };
  const int64_t group = builder.input_group(down.weight);
  const int64_t unit = fits(group) ? group : fits(kChunkCols) ? kChunkCols : 1;
  const Range units = builder.share(width / unit);
  return {units.begin * unit, units.end * unit};
}

Linear MlpSpec::declare_up(Builder& builder) const {
  const bool gated = is_gate(activation);
  Fused rows;
  if (gated) rows.add(gate, own_columns(builder));
  rows.add(up, own_columns(builder));
  return Linear::of(builder, rows, gated ? Join::Interleave : Join::Stack);
}

}  // namespace lockstep
