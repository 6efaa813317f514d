#include "ops/expert_references.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "ops/linear_reference.h"

namespace lockstep::test {
namespace {

constexpr float kCap = 1.5F;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// The indices of the `count` highest values, of equal ones the lower, in ascending order.
std::vector<int64_t> highest(const std::vector<double>& values, int64_t count) {
  std::vector<int64_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int64_t index) { return values[index]; });
  order.resize(count);
  std::ranges::sort(order);
  return order;
}

std::vector<double> within_best_groups(const std::vector<double>& values, const RouteSpec& spec) {
  if (spec.groups == 1) return values;
  const int64_t size = spec.experts / spec.groups;
  std::vector<double> sums;
  for (auto first = values.begin(); first != values.end(); first += size) {
    const std::vector<int64_t> two = highest({first, first + size}, 2);
    sums.push_back(first[two[0]] + first[two[1]]);
  }
  std::vector<double> kept(values.size(), -INFINITY);
  for (const int64_t group : highest(sums, spec.chosen_groups))
    std::copy_n(&values[group * size], size, &kept[group * size]);
  return kept;
}

Routing make_routing(Rig& rig, int64_t rows, int64_t experts, int64_t chosen, bool shared) {
  return {experts, chosen,
          reinterpret_cast<ExpertChoice*>(rig.bytes(rows * chosen * int64_t{sizeof(ExpertChoice)})),
          shared ? reinterpret_cast<float*>(rig.bytes(rows * 4)) : nullptr};
}

// Into the rows of `dense` from `first`, as Router::expected() has them.
void read_routing(Rig& rig, const Routing& routing, int64_t first, int64_t rows, Values& dense) {
  std::vector<ExpertChoice> choices(rows * routing.chosen);
  rig->memory().download(choices.data(), routing.choices,
                         std::ssize(choices) * int64_t{sizeof(ExpertChoice)});
  std::vector<float> shared(rows, NAN);
  if (routing.shared_weights != nullptr)
    rig->memory().download(shared.data(), routing.shared_weights, rows * 4);
  for (int64_t r = 0; r < rows; ++r) {
    int32_t previous = -1;
    for (int64_t c = 0; c < routing.chosen; ++c) {
      const auto [expert, weight] = choices[r * routing.chosen + c];
      if (expert <= previous || expert >= routing.experts)
        throw std::logic_error("a row's experts do not ascend");
      dense(first + r, expert) = weight;
      previous = expert;
    }
    dense(first + r, routing.experts) = shared[r];
  }
}

// One rank's experts.
struct Mixture {
  std::vector<Weights> up;
  std::vector<Weights> down;
  Values up_biases;
  Values down_biases;
};

// Draws one of an expert's matrices, and returns its product with the rows of `in`.
Expected multiply(Random& random, const Target& target, const MixSpec& spec, const Expected& in,
                  Weights& weights) {
  const auto [outputs, cols, format] = weights.shape;
  weights = {uneven_rows(random, outputs, cols, 2 / std::sqrt(in.value.cols), target.dtype), target.dtype,
             format};
  const Values met = spec.ordered ? order_inputs(random, in.value, false, weights) : in.value;
  Expected product(met.rows, outputs);
  add_product(met, weights, target, target.activations(), product, false);
  // The inputs' own errors are independent, and each lies within its slack. So this is over four deviations.
  for (int64_t r = 0; r < met.rows; ++r) {
    for (int64_t n = 0; n < outputs; ++n) {
      double squares = 0;
      for (int64_t k = 0; k < cols; ++k) {
        const int64_t input = spec.ordered ? weights.input_order[k] : k;
        const double error = input < 0 ? 0 : in.slack(r, input) * weights.values(n, k);
        squares += error * error;
      }
      product.slack(r, n) += 2.5 * std::sqrt(squares);
    }
  }
  return product;
}

// Draws an expert's matrices, and returns its result for the given rows of `in`.
Expected run_expert(Random& random, const Target& target, const MixSpec& spec, const Values& in,
                    const std::vector<int64_t>& rows, int64_t expert, Mixture& mixture) {
  Expected own(std::ssize(rows), in.cols);
  for (int64_t r = 0; r < own.value.rows; ++r) own.value.copy_row(r, in, rows[r]);
  const auto layer = [&](const Expected& from, Weights& weights, const Values& biases, Activation activation,
                         DType rounded) {
    const LinearSpec finish{
        .outputs = weights.shape.rows, .bias = spec.biases, .activation = activation, .cap = kCap};
    return finish_linear(multiply(random, target, spec, from, weights),
                         spec.biases ? biases.row_range(expert, 1) : Values(), finish, roundoff(rounded));
  };
  const Expected hidden = layer(own, mixture.up[expert], mixture.up_biases, spec.activation, target.dtype);
  return layer(hidden, mixture.down[expert], mixture.down_biases, Activation::None, target.activations());
}

// Draws one rank's experts, and adds their weighted results to `sum`. A score's sigmoid is its weight.
Mixture add_mixture(Random& random, const Target& target, const MixSpec& spec, const Values& in,
                    const Values& scores, Expected& sum) {
  const auto blank = [&](int64_t outputs, int64_t inputs) {
    Weights weights;
    weights.shape = {outputs, spec.ordered ? round_up(inputs + 1, kChunkCols) : inputs, spec.format};
    if (spec.ordered) weights.input_order.assign(weights.shape.cols, -1);
    return std::vector(spec.experts, weights);
  };
  const int64_t up_rows = spec.hidden * (is_gate(spec.activation) ? 2 : 1);
  Mixture mixture{blank(up_rows, spec.width), blank(spec.width, spec.hidden),
                  random.values(spec.biases ? spec.experts : 0, up_rows, -1, 1),
                  random.values(spec.biases ? spec.experts : 0, spec.width, -1, 1)};
  std::vector<std::vector<int64_t>> rows_of(spec.experts);
  for (int64_t r = 0; r < in.rows; ++r) {
    for (const int64_t expert : highest(scores.row_range(r, 1).columns(0, spec.experts).data, spec.chosen))
      rows_of[expert].push_back(r);
  }
  for (int64_t expert = 0; expert < spec.experts; ++expert) {
    const std::vector<int64_t>& rows = rows_of[expert];
    if (rows.empty()) continue;
    const Expected results = run_expert(random, target, spec, in, rows, expert, mixture);
    for (int64_t r = 0; r < std::ssize(rows); ++r) {
      const double weight = sigmoid(scores(rows[r], expert));
      for (int64_t c = 0; c < spec.width; ++c) {
        sum.value(rows[r], c) += weight * results.value(r, c);
        sum.slack(rows[r], c) +=
            weight * (results.slack(r, c) + 4 * kFp32Noise * std::abs(results.value(r, c)));
      }
    }
  }
  return mixture;
}

// Multiples of 1/8, so that they are exact in any dtype and either tie or are far apart. The popular experts
// are spread over the others.
Values draw_scores(Random& random, int64_t rows, const MixSpec& spec) {
  Values scores(rows, spec.experts + 1);
  for (double& score : scores.data) score = static_cast<double>(random.below(33) - 16) / 8;
  const std::vector<int32_t> places = random.permutation(spec.experts);
  for (int64_t r = 0; spec.popular > 0 && r < rows; ++r) {
    for (int64_t e = 0; e < spec.experts; ++e) scores(r, e) -= places[e] < spec.popular ? 0 : 5;
  }
  return scores;
}

}  // namespace

Router::Router(const RouteSpec& spec) : spec(spec) {
  Random random(spec.experts * 1000 + spec.inputs);
  const double bound = 2 / std::sqrt(spec.inputs);
  weight = random.values(spec.experts + (spec.shared ? 1 : 0), spec.inputs, -bound, bound);
  bias = random.values(spec.bias ? 1 : 0, spec.experts, -1, 1);
  // Some values become negative, which must still beat the experts of the groups that are left out.
  choice_bias = random.values(spec.choice_bias ? 1 : 0, spec.experts, -0.7, 0.2);
}

Expected Router::expected(const Values& in) const {
  Expected dense(in.rows, spec.experts + 1);
  std::ranges::fill(dense.value.data, NAN);
  for (int64_t r = 0; r < in.rows; ++r) {
    std::vector<double> logits(weight.rows);
    double magnitude = 0;
    for (int64_t e = 0; e < weight.rows; ++e) {
      logits[e] = spec.bias && e < spec.experts ? bias(0, e) : 0;
      double own = std::abs(logits[e]);
      for (int64_t k = 0; k < in.cols; ++k) {
        logits[e] += in(r, k) * weight(e, k);
        own += std::abs(in(r, k) * weight(e, k));
      }
      magnitude = std::max(magnitude, own);
    }
    if (spec.shared) dense.value(r, spec.experts) = sigmoid(logits.back());
    logits.resize(spec.experts);

    const double largest = std::ranges::max(logits);
    double sum = 0;
    for (const double logit : logits) sum += std::exp(logit - largest);
    std::vector<double> scores = logits;
    std::vector<double> values = logits;
    for (int64_t e = 0; e < spec.experts; ++e) {
      scores[e] = spec.by_sigmoid ? sigmoid(logits[e]) : std::exp(logits[e] - largest) / sum;
      if (spec.by_sigmoid) values[e] = scores[e] + (spec.choice_bias ? choice_bias(0, e) : 0);
    }
    const std::vector<int64_t> chosen = highest(within_best_groups(values, spec), spec.chosen);
    double chosen_sum = 1e-20;
    for (const int64_t e : chosen) chosen_sum += scores[e];
    for (const int64_t e : chosen)
      dense.value(r, e) = scores[e] / (spec.normalizes ? chosen_sum : 1) * spec.scale;
    // An error in a logit is at most that share of its score, and of the sum that divides it.
    for (int64_t e = 0; e <= spec.experts; ++e)
      dense.slack(r, e) = 2 * kFp32Noise * (magnitude + 2) * dense.value(r, e);
  }
  return dense;
}

Values Router::found(const Target& target, const Values& in, int64_t step_rows, Layout layout) const {
  Rig rig(target);
  rig->prepare({.limits = {step_rows, 1, 1, 1, step_rows, 0},
                .vocab = 16,
                .mixtures = {{spec.experts, spec.chosen, {2, in.cols}, {in.cols, 1}}}});
  RouteArgs args{.in = rig.matrix(target.activations(), step_rows, in.cols, layout),
                 .weight = rig.floats(weight),
                 .bias = rig.floats(bias),
                 .by_sigmoid = spec.by_sigmoid,
                 .choice_bias = rig.floats(choice_bias),
                 .groups = spec.groups,
                 .chosen_groups = spec.chosen_groups,
                 .normalizes = spec.normalizes,
                 .scale = spec.scale,
                 .routing = make_routing(rig, step_rows, spec.experts, spec.chosen, spec.shared)};
  Values dense(in.rows, spec.experts + 1, NAN);
  for (int64_t first = 0; first < in.rows; first += step_rows) {
    const auto rows = static_cast<int32_t>(std::min(step_rows, in.rows - first));
    args.in.rows = rows;
    rig.write(args.in, in.row_range(first, rows));
    rig->executor().run({std::vector<int32_t>(rows), {{.length = rows}}}, false,
                        [&](const Step&) { rig->ops().route(args); });
    read_routing(rig, args.routing, first, rows, dense);
  }
  return dense;
}

Problem mix_problem(const Target& target, const Lengths& lengths, const MixSpec& spec) {
  Random random(spec.experts * 1000 + spec.width);
  const int64_t rows = total(lengths);
  Values in = uneven_rows(random, rows, spec.width, 2, target.dtype);
  Values scores = draw_scores(random, rows, spec);
  Expected out(rows, spec.width);
  Values before(rows, spec.width, NAN);
  Mixture mixture;
  for (int rank = 0; rank < spec.share.ranks; ++rank) {
    Expected sum(rows, spec.width);
    const Values start = spec.adds_to_out ? random.values(rows, spec.width, -1, 1, target.dtype) : before;
    for (int64_t r = 0; spec.adds_to_out && r < rows; ++r) {
      for (int64_t c = 0; c < spec.width; ++c) {
        sum.value(r, c) = start(r, c) * (spec.shared_weights ? sigmoid(scores(r, spec.experts)) : 1);
        sum.slack(r, c) = 4 * kFp32Noise * std::abs(start(r, c));
      }
    }
    Mixture its_mixture = add_mixture(random, target, spec, in, scores, sum);
    for (size_t i = 0; i < out.value.data.size(); ++i) {
      out.value.data[i] += sum.value.data[i];
      out.slack.data[i] += sum.slack.data[i] + roundoff(target.activations()) * (std::abs(sum.value.data[i]) +
                                                                                 std::abs(out.value.data[i]));
    }
    if (rank != spec.share.rank) continue;
    mixture = std::move(its_mixture);
    before = start;
  }
  if (spec.nan_row >= 0) {
    for (Values* values : {&in, &scores, &out.value})
      values->copy_row(spec.nan_row, Values(1, values->cols, NAN), 0);
  }

  Problem problem{
      .lengths = lengths,
      .workload = {.mixtures = {{spec.experts, spec.chosen, mixture.up[0].shape, mixture.down[0].shape}}}};
  // The router's inputs are the scores, so it is also in the workload with their width.
  problem.workload.mixtures.push_back({spec.experts, spec.chosen, {2, scores.cols}, {scores.cols, 1}});
  problem.operands = {
      {"in", target.activations(), in},
      {"scores", target.activations(), scores},
      {"out", target.activations(), before, out, false, spec.reduce ? Memory::Collective : Memory::Scratch}};
  problem.set_up = [=](Stage& stage) -> Apply {
    Rig& rig = stage.rig;
    Values identity(spec.experts + 1, spec.experts + 1);
    for (int64_t e = 0; e <= spec.experts; ++e) identity(e, e) = 1;
    const Routing routing = make_routing(rig, rows, spec.experts, spec.chosen, spec.shared_weights);
    const MixExpertsArgs fixed{.routing = routing,
                               .up = rig.pack(mixture.up, mixture.up_biases),
                               .activation = spec.activation,
                               .cap = kCap,
                               .down = rig.pack(mixture.down, mixture.down_biases),
                               .adds_to_out = spec.adds_to_out,
                               .reduce = spec.reduce};
    return [fixed, weight = rig.floats(identity)](Ops& ops, const Step&, const std::vector<Matrix>& m) {
      ops.route({.in = m[1], .weight = weight, .by_sigmoid = true, .routing = fixed.routing});
      MixExpertsArgs args = fixed;
      args.in = m[0];
      args.out = m[2];
      ops.mix_experts(args);
    };
  };
  return problem;
}

}  // namespace lockstep::test
