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
          width, "MLP columns", width};
}

std::unique_ptr<LayerBlock> MlpSpec::build(Builder& builder) const {
  return std::make_unique<Mlp>(builder, *this);
}

void MlpSpec::name(const std::string& gate_module, const std::string& up_module,
                   const std::string& down_module, int64_t inputs, bool has_bias) {
  if (is_gate(activation)) gate = Affine::of(gate_module, {width, inputs}, has_bias);
  up = Affine::of(up_module, {width, inputs}, has_bias);
  down = Affine::of(down_module, {inputs, width}, has_bias);
}

// Where the width allows, cuts fall between quantization groups, which also keeps rows aligned.
Range MlpSpec::own_columns(const Builder& builder) const {
  const auto fits = [&](int64_t unit) { return width % unit == 0 && width >= unit * builder.ranks(); };
  const int64_t group = builder.input_group(down.weight);
  const int64_t unit = fits(group) ? group : fits(kChunkCols) ? kChunkCols : 1;
  const Range units = builder.share(width / unit);
  return {units.begin * unit, units.end * unit};
}

Fused MlpSpec::up_rows(Range columns) const {
  const int64_t rows_each = up.weight.rows() / width;
  Fused rows;
  if (!gate.weight.absent()) rows.add(gate, columns);
  rows.add(up, {columns.begin * rows_each, columns.end * rows_each});
  return rows;
}

Linear MlpSpec::declare_up(Builder& builder) const {
  return Linear::of(builder, up_rows(own_columns(builder)), up_join());
}

}  // namespace lockstep
