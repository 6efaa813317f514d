#include "models/layers/experts.h"

#include <fmt/core.h>

#include <cmath>
#include <utility>

namespace lockstep {
namespace {

// An expert has only a few quantization groups, so whole ones could leave a rank twice another's work.
Range own_expert_columns(const Builder& builder, const MlpSpec& expert) {
  const bool has_whole_chunks =
      expert.width % kChunkCols == 0 && expert.width >= kChunkCols * builder.ranks();
  const int64_t unit = has_whole_chunks ? kChunkCols : 1;
  const Range units = builder.share(expert.width / unit);
  return {units.begin * unit, units.end * unit};
}

RouteArgs declare_router(Builder& builder, const ExpertsSpec& spec) {
  Segments rows = {whole(spec.router.weight)};
  if (!spec.shared_gate.absent()) rows.push_back(whole(spec.shared_gate));
  RouteArgs route = spec.rule;
  route.weight =
      builder.floats(rows, {.random_spread = std::sqrt(3 / static_cast<float>(spec.router.weight.cols()))});
  route.bias = builder.floats({whole(spec.router.bias)});
  if (!spec.choice_bias.absent()) route.choice_bias = builder.floats({whole(spec.choice_bias)});
  // These two are dense, and so need no more than a matrix with their rows' size.
  const Matrix choices =
      builder.fp32_activations("choices", spec.chosen * sizeof(ExpertChoice) / sizeof(float));
  route.routing = {spec.count, spec.chosen, reinterpret_cast<ExpertChoice*>(choices.data)};
  if (!spec.shared_gate.absent())
    route.routing.shared_weights =
        reinterpret_cast<float*>(builder.fp32_activations("shared weights", 1).data);
  return route;
}

MixExpertsArgs declare_experts(Builder& builder, const ExpertsSpec& spec, const Routing& routing) {
  const Range columns = own_expert_columns(builder, spec.each);
  std::vector<Segments> ups;
  std::vector<Segments> downs;
  Segments up_biases;
  Segments down_biases;
  for (int64_t number = 0; number < spec.count; ++number) {
    const MlpSpec expert = spec.expert(number);
    Fused up = expert.up_rows(columns);
    ups.push_back(std::move(up.weights));
    downs.push_back({split_cols(expert.down.weight, columns)});
    // No family has a gate with a bias of its own here.
    up_biases.push_back(up.biases.back());
    // It is weighted before the sum over ranks, so one rank adds it for all.
    if (builder.layout().rank == 0) down_biases.push_back(whole(expert.down.bias));
  }
  MixExpertsArgs mix{.routing = routing, .activation = spec.each.activation, .cap = spec.cap};
  mix.up = builder.expert_matrices(std::move(ups), spec.each.up_join());
  mix.up.bias = builder.floats(std::move(up_biases));
  mix.down = builder.expert_matrices(std::move(downs), Join::SideBySide);
  mix.down.bias = builder.floats(std::move(down_biases));
  builder.note_mixture(mix.shape());
  return mix;
}

class Experts final : public LayerBlock {
 public:
  Experts(Builder& builder, const ExpertsSpec& spec)
      : route_(declare_router(builder, spec)), mix_(declare_experts(builder, spec, route_.routing)) {
    if (!spec.to_latent.weight.absent()) {
      const Range all{0, spec.to_latent.weight.rows()};
      Fused rows;
      rows.add(spec.to_latent, all);
      to_latent_ = Linear::of(builder, rows);
      latent_ = builder.activations("latent", all.size());
      output_.add(spec.from_latent, all);
    }
    Range shared_columns;
    if (spec.shared) {
      shared_columns = spec.shared->own_columns(builder);
      shared_up_ = spec.shared->declare_up(builder);
      shared_activation_ = spec.shared->activation;
      output_.add(spec.shared->down, shared_columns);
    }
    hidden_ = builder.activations("mlp", latent_.cols + shared_columns.size());
  }

  void forward(const Pass& pass, const AddNormArgs& norm, LinearArgs output) const override {
    output.in = pass.rows_of(hidden_);
    to_latent_ ? mix_in_latent_space(pass, norm, output) : mix_onto_shared(pass, norm, output);
  }

 private:
  void route(const Pass& pass, const Matrix& normed) const {
    RouteArgs args = route_;
    args.in = normed;
    pass.ops.route(args);
  }

  void mix_onto_shared(const Pass& pass, const AddNormArgs& norm, LinearArgs output) const {
    MixExpertsArgs mix = mix_;
    mix.in = norm.out;
    mix.adds_to_out = shared_up_.has_value();
    mix.reduce = std::exchange(output.reduce, false);
    mix.out = output.out;
    if (shared_up_) {
      pass.ops.norm_mlp(
          pass.step,
          {.norm = norm, .up = shared_up_->args(norm.out, output.in, shared_activation_), .down = output});
    } else {
      pass.ops.add_norm(pass.step, norm);
    }
    route(pass, norm.out);
    pass.ops.mix_experts(mix);
  }

  // The way back is linear, so each rank takes its own part of the sum back, in one product with the shared
  // expert's last.
  void mix_in_latent_space(const Pass& pass, const AddNormArgs& norm, const LinearArgs& output) const {
    MixExpertsArgs mix = mix_;
    mix.in = pass.rows_of(latent_);
    mix.out = output.in.columns(0, latent_.cols);
    pass.ops.norm_linear(pass.step, norm, to_latent_.value().args(norm.out, mix.in));
    if (shared_up_) {
      const Matrix shared = output.in.columns(latent_.cols, output.in.cols - latent_.cols);
      pass.ops.linear(shared_up_->args(norm.out, shared, shared_activation_));
    }
    route(pass, norm.out);
    pass.ops.mix_experts(mix);
    pass.ops.linear(output);
  }

  // These two hold what is the same in every step.
  RouteArgs route_;
  MixExpertsArgs mix_;
  std::optional<Linear> to_latent_;
  std::optional<Linear> shared_up_;
  Activation shared_activation_ = Activation::None;
  Matrix latent_;
  Matrix hidden_;  // What the output projection reads: [the mixed latents | the shared expert's columns].
};

}  // namespace

MlpSpec ExpertsSpec::expert(int64_t number) const {
  MlpSpec mlp = each;
  for (Affine* affine : {&mlp.gate, &mlp.up, &mlp.down}) {
    for (Source* source : {&affine->weight, &affine->bias}) {
      if (!source->absent()) source->tensor.replace(source->tensor.find(kNumber), 1, std::to_string(number));
    }
  }
  return mlp;
}

BlockFacts ExpertsSpec::facts() const {
  const int64_t narrowest = std::min(each.width, shared ? shared->width : each.width);
  return {fmt::format("experts {} {} {} {} {} {} {} {}", count, chosen, rule.by_sigmoid, rule.groups,
                      each.facts().kind, shared ? shared->facts().kind : "", shared_gate.absent(),
                      to_latent.weight.absent()),
          std::nullopt, narrowest, "columns in an expert", narrowest};
}

std::unique_ptr<LayerBlock> ExpertsSpec::build(Builder& builder) const {
  return std::make_unique<Experts>(builder, *this);
}

}  // namespace lockstep
