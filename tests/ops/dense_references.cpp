// The ops that treat each row by itself.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "ops/linear_reference.h"

namespace lockstep::test {
namespace {

constexpr float kEpsilon = 0.01F;  // Large enough that leaving it out shows.

double activate(const LinearSpec& spec, double x) {
  switch (spec.activation) {
    case Activation::None: return x;
    case Activation::SoftCap: return spec.cap * std::tanh(x / spec.cap);
    case Activation::GeluTanh:
    case Activation::GeluTanhGate:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::GeluErf: return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::Relu: return std::max(x, 0.0);
    case Activation::ReluSquared: return std::pow(std::max(x, 0.0), 2);
    case Activation::ClampedGate: {
      const double g = std::min<double>(x, spec.cap);
      return g / (1 + std::exp(-1.702 * g));
    }
    default: return x / (1 + std::exp(-x));
  }
}

// What a gate multiplies, from the sum of its second row.
double gated_factor(const LinearSpec& spec, double up) {
  return spec.activation == Activation::ClampedGate ? std::clamp<double>(up, -spec.cap, spec.cap) + 1 : up;
}

// How far each input moves at most when its group is rounded to 8 bits: half of one of 127 steps.
Values input_rounding(const Values& in) {
  Values errors(in.rows, in.cols);
  for (int64_t r = 0; r < in.rows; ++r) {
    for (int64_t first = 0; first < in.cols; first += kChunkCols) {
      const int64_t end = std::min(in.cols, first + kChunkCols);
      double peak = 0;
      for (int64_t k = first; k < end; ++k) peak = std::max(peak, std::abs(in(r, k)));
      for (int64_t k = first; k < end; ++k) errors(r, k) = peak / 254;
    }
  }
  return errors;
}

// How far tensor cores may pull a sum of `count` terms toward zero. They add four or more products at a time
// to the running sum, and cut the result to fp32 rather than round it (Fasi et al., 2021). Each cut loses up
// to 2^-23 of that sum and all go the same way, so they add up rather than cancel. In any order of the terms,
// the running sum strays from its path between 0 and `dot` by a standard deviation of at most `norm` / 2,
// where `norm` is the root of the terms' squares; four of those are allowed. The products are cut too, but
// their signs vary, so kFp32Noise covers that.
double truncation_drift(int64_t count, double dot, double norm) {
  return static_cast<double>(ceil_div(count, 4)) * 0x1p-23 * (std::abs(dot) + 2 * norm);
}

}  // namespace

Values uneven_rows(Random& random, int64_t rows, int64_t cols, double bound, DType dtype) {
  Values values(rows, cols);
  for (int64_t r = 0; r < rows; ++r) {
    const double row_bound = bound * random.uniform(0.3, 1.5);
    values.copy_row(r, random.values(1, cols, -row_bound, row_bound, dtype), 0);
  }
  return values;
}

Values order_inputs(Random& random, const Values& in, bool scaled, Weights& weights) {
  const int64_t cols = weights.shape.cols;
  weights.input_order = random.permutation(cols);
  if (scaled) weights.input_scales = random.values(1, cols, 0.3, 2);
  Values ordered(in.rows, cols);
  for (int64_t k = 0; k < cols; ++k) {
    int32_t& input = weights.input_order[k];
    if (input >= in.cols) input = -1;
    for (int64_t r = 0; r < in.rows && input >= 0; ++r)
      ordered(r, k) = in(r, input) * (scaled ? weights.input_scales(0, k) : 1);
  }
  return ordered;
}

void add_product(const Values& in, const Weights& weights, const Target& target, DType stored, Expected& sum,
                 bool may_round_to_fp8) {
  // On a GPU, widened weights may be rounded to the dtype, as are scaled inputs; FP8 rounds both factors.
  const QuantFormat& format = weights.shape.format;
  const double roundings = weights.input_scales.data.empty() ? 1 : 2;
  const double factor_roundoff = !target.gpu() || !format.is_quantized() ? 0
                                 : format == kFp8ByRow && may_round_to_fp8
                                     ? kFp8Roundoff
                                     : roundings * roundoff(target.dtype);
  const bool rounds_inputs = !target.gpu() && format.is_quantized() && format.element != Quantization::Fp8;
  const Values errors = rounds_inputs ? input_rounding(in) : Values(in.rows, in.cols);
  for (int64_t r = 0; r < in.rows; ++r) {
    for (int64_t n = 0; n < weights.shape.rows; ++n) {
      double dot = 0;
      double magnitude = 0;
      double term_squares = 0;
      double squares = 0;
      for (int64_t k = 0; k < in.cols; ++k) {
        const double term = in(r, k) * weights.values(n, k);
        dot += term;
        magnitude += std::abs(term);
        term_squares += term * term;
        const double error = factor_roundoff * term + errors(r, k) * weights.values(n, k);
        squares += error * error;
      }
      sum.value(r, n) += dot;
      sum.slack(r, n) += kFp32Noise * magnitude + 4 * std::sqrt(squares) +
                         roundoff(stored) * (std::abs(dot) + std::abs(sum.value(r, n)));
      if (target.gpu() && target.dtype != DType::F32)
        sum.slack(r, n) += truncation_drift(in.cols, dot, std::sqrt(term_squares));
    }
  }
}

Expected finish_linear(const Expected& product, const Values& bias, const LinearSpec& spec, double rounding) {
  Expected out = product;
  for (int64_t r = 0; r < out.value.rows; ++r) {
    for (int64_t n = 0; n < spec.outputs; ++n) {
      const double x = product.value(r, n) + (spec.bias ? bias(0, n) : 0);
      const bool gated = is_gate(spec.activation);
      const bool activated = gated ? n % 2 == 0 : n >= spec.activation_from;
      out.value(r, n) = activated ? activate(spec, x) : gated ? gated_factor(spec, x) : x;
      // No activation is steeper than 1.2, except for the square. Adding 1 to a factor enlarges what is
      // rounded.
      const double size = std::abs(x) + (spec.activation == Activation::ClampedGate && !activated ? 1 : 0);
      const double slack = 1.2 * product.slack(r, n) + (2 * rounding + kFp32Noise) * size;
      const bool squared = activated && spec.activation == Activation::ReluSquared;
      out.slack(r, n) = squared ? slack * (2 * std::abs(x) + slack) : slack;
    }
  }
  if (!is_gate(spec.activation)) return out;
  Expected gated(out.value.rows, spec.outputs / 2);
  for (size_t i = 0; i < gated.value.data.size(); ++i) {
    const double gate = out.value.data[2 * i];
    const double up = out.value.data[2 * i + 1];
    gated.value.data[i] = gate * up;
    gated.slack.data[i] = (std::abs(gate) + out.slack.data[2 * i]) * out.slack.data[2 * i + 1] +
                          std::abs(up) * out.slack.data[2 * i];
  }
  return gated;
}

Problem embed_problem(const Target& target, const Lengths& lengths, const EmbedSpec& spec) {
  Random random(spec.vocab);
  const Values table = random.values(spec.vocab, spec.width, -2, 2, target.dtype);
  const Weights whole(table, target.dtype, spec.format);
  const Range mine = split_evenly(spec.vocab, spec.share.ranks, spec.share.rank);
  const Weights part(table.row_range(mine.begin, mine.size()), target.dtype, spec.format);

  Problem problem{.lengths = lengths, .workload = {.vocab = spec.vocab, .gemms = {part.shape}}};
  Expected out(total(lengths), spec.width);
  const double rounding = spec.format.is_quantized() ? roundoff(target.activations()) : 0;
  for (int64_t r = 0; r < out.value.rows; ++r) {
    // The first rows take the two ends of each rank's share.
    const Range edges = split_evenly(spec.vocab, spec.share.ranks, r / 2);
    const int64_t edge = r % 2 == 0 ? edges.end - 1 : edges.begin;
    problem.tokens.push_back(
        static_cast<int32_t>(r < 2 * spec.share.ranks ? edge : random.below(spec.vocab)));
    out.value.copy_row(r, whole.values, problem.tokens.back());
    for (int64_t c = 0; c < spec.width; ++c) out.slack(r, c) = rounding * std::abs(out.value(r, c));
  }
  problem.operands = {
      output("out", spec.fp32_out ? DType::F32 : target.activations(), out, Memory::Collective)};
  problem.set_up = [=](Stage& stage) -> Apply {
    return [=, packed = stage.rig.pack(part)](Ops& ops, const Step& step, const std::vector<Matrix>& m) {
      ops.embed(step, {packed, mine.begin, m[0]});
    };
  };
  return problem;
}

Problem linear_problem(const Target& target, const Lengths& lengths, const LinearSpec& spec) {
  Random random(spec.outputs * 1000 + spec.inputs);
  const int64_t rows = total(lengths);
  const DType out_dtype = spec.fp32_out ? DType::F32 : target.activations();
  const Values bias = random.values(spec.bias ? 1 : 0, spec.outputs, -1, 1);
  Expected product(rows, spec.outputs + (spec.reduce ? 1 : 0));
  Values before(rows, product.value.cols, NAN);
  Values in;
  Weights weights;
  for (int rank = 0; rank < spec.share.ranks; ++rank) {
    const Values its_in = uneven_rows(random, rows, spec.inputs, 2, target.dtype);
    Weights its_weights(uneven_rows(random, spec.outputs, std::max(spec.inputs, spec.ordered_cols),
                                    2 / std::sqrt(spec.inputs), target.dtype),
                        target.dtype, spec.format, spec.device_rounds);
    const Values met =
        spec.ordered_cols > 0 ? order_inputs(random, its_in, spec.input_scales, its_weights) : its_in;
    add_product(met, its_weights, target, out_dtype, product);
    for (int64_t r = 0; spec.reduce && r < rows; ++r) {
      const auto rider = static_cast<double>(random.below(16));  // Sums of these are exact in any dtype.
      product.value(r, spec.outputs) += rider;
      if (rank == spec.share.rank) before(r, spec.outputs) = rider;
    }
    if (rank != spec.share.rank) continue;
    in = its_in;
    weights = its_weights;
  }

  Problem problem{.lengths = lengths, .workload = {.gemms = {weights.shape}}};
  // With an activation, the product may first be stored as an activation.
  const double rounding = roundoff(spec.activation == Activation::None ? out_dtype : target.activations());
  problem.operands = {{"in", target.activations(), in},
                      spec.reduce ? Operand{"out", out_dtype, before, product, false, Memory::Collective}
                                  : output("out", out_dtype, finish_linear(product, bias, spec, rounding))};
  problem.set_up = [=](Stage& stage) -> Apply {
    const LinearArgs fixed{.weight = stage.rig.pack(weights),
                           .bias = stage.rig.floats(bias),
                           .activation = spec.activation,
                           .activation_from = spec.activation_from,
                           .reduce = spec.reduce,
                           .cap = spec.cap};
    return [fixed](Ops& ops, const Step&, const std::vector<Matrix>& m) {
      LinearArgs args = fixed;
      args.in = m[0];
      args.out = args.reduce ? m[1].columns(0, m[1].cols - 1) : m[1];
      ops.linear(args);
    };
  };
  return problem;
}

Problem add_norm_problem(const Target& target, const Lengths& lengths, const AddNormSpec& spec) {
  Random random(spec.width);
  const int64_t rows = total(lengths);
  const int64_t width = spec.width;
  const bool deferred = spec.deferred_width > 0;
  const DType delta_dtype = spec.fp32_delta || deferred ? DType::F32 : target.activations();
  Values delta = uneven_rows(random, rows, width + (deferred ? 1 : 0), 1, delta_dtype);
  const Values residual =
      spec.first ? Values(rows, width, NAN) : random.values(rows, width, spec.mean - 1, spec.mean + 1);
  const Values bias = random.values(spec.biases ? 1 : 0, width, -1, 1);
  const Values norm_bias = random.values(spec.biases ? 1 : 0, width, -1, 1);
  const Values weight = random.values(1, width, 0.5, 1.5);
  const Values table = random.values(spec.positions ? std::ranges::max(lengths) : 0, width, -1, 1);
  const std::vector<int> positions = positions_of(lengths);

  Expected sum(rows, width);
  Expected out(rows, width);
  for (int64_t r = 0; r < rows; ++r) {
    double scale = 1;
    if (deferred) {
      delta(r, width) = round_to(DType::F32, random.uniform(0.05, 3) * spec.deferred_width);
      scale = 1 / std::sqrt(delta(r, width) / spec.deferred_width + kEpsilon);
    }
    double mean = 0;
    for (int64_t c = 0; c < width; ++c) {
      for (const double term :
           {spec.first ? 0 : residual(r, c), delta(r, c) * scale * spec.multiplier,
            spec.biases ? bias(0, c) * spec.multiplier : 0, spec.positions ? table(positions[r], c) : 0}) {
        sum.value(r, c) += term;
        sum.slack(r, c) += kFp32Noise * std::abs(term);
      }
      if (spec.kind == NormKind::Layer) mean += sum.value(r, c) / width;
    }
    double variance = 0;
    for (int64_t c = 0; c < width; ++c) variance += std::pow(sum.value(r, c) - mean, 2) / width;
    const double deviation = std::sqrt(variance + kEpsilon);
    const double sum_noise = kFp32Noise + roundoff(DType::F32) * std::sqrt(width);
    for (int64_t c = 0; c < width; ++c) {
      const double normed = (sum.value(r, c) - mean) / deviation * weight(0, c);
      out.value(r, c) = normed + (spec.biases ? norm_bias(0, c) : 0);
      out.slack(r, c) =
          (sum.slack(r, c) + sum_noise * (std::abs(mean) + deviation)) / deviation * weight(0, c) +
          sum_noise * std::abs(normed);
    }
  }
  if (spec.no_norm) out = sum;
  if (spec.replaces_residual) sum = out;
  const DType out_dtype = spec.fp32_out ? DType::F32 : target.activations();
  for (size_t i = 0; i < out.value.data.size(); ++i)
    out.slack.data[i] += roundoff(out_dtype) * std::abs(out.value.data[i]);

  Problem problem{.lengths = lengths};
  problem.operands = {
      {"delta", delta_dtype, delta}, {"residual", DType::F32, residual, sum}, output("out", out_dtype, out)};
  problem.set_up = [=](Stage& stage) -> Apply {
    const AddNormArgs fixed{.bias = stage.rig.floats(bias),
                            .deferred_width = spec.deferred_width,
                            .position_table = stage.rig.floats(table),
                            .first = spec.first,
                            .kind = spec.kind,
                            .epsilon = kEpsilon,
                            .weight = spec.no_norm ? nullptr : stage.rig.floats(weight),
                            .norm_bias = stage.rig.floats(norm_bias),
                            .multiplier = spec.multiplier,
                            .replaces_residual = spec.replaces_residual};
    return [fixed, width](Ops& ops, const Step& step, const std::vector<Matrix>& m) {
      AddNormArgs args = fixed;
      args.delta = m[0].columns(0, width);
      args.residual = m[1];
      args.out = m[2];
      ops.add_norm(step, args);
    };
  };
  return problem;
}

Problem group_norm_problem(const Target& target, const Lengths& lengths, const GroupNormSpec& spec) {
  Random random(spec.width);
  const int64_t rows = total(lengths);
  const int64_t groups = spec.width / spec.group_width;
  const bool deferred = spec.scope == GroupNormScope::Deferred;
  Values x = uneven_rows(random, rows * groups, spec.group_width, 2, target.dtype);
  x.rows = rows;
  x.cols = spec.width;
  const Values weight = spec.weight ? random.values(1, spec.width, 0.5, 1.5) : Values(1, spec.width, 1);

  Expected out(rows, spec.width);
  Expected squares(rows, groups);
  const double sum_noise = kFp32Noise + roundoff(DType::F32) * std::sqrt(spec.group_width);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < spec.width; ++c) squares.value(r, c / spec.group_width) += x(r, c) * x(r, c);
    for (int64_t c = 0; c < spec.width; ++c) {
      const double sum = squares.value(r, c / spec.group_width);
      squares.slack(r, c / spec.group_width) = sum_noise * sum;
      out.value(r, c) =
          x(r, c) * weight(0, c) / (deferred ? 1 : std::sqrt(sum / spec.group_width + kEpsilon));
      out.slack(r, c) = (sum_noise + roundoff(target.activations())) * std::abs(out.value(r, c));
    }
  }

  const Range mine = split_evenly(spec.width, spec.share.ranks, spec.share.rank);
  Problem problem{.lengths = lengths};
  problem.operands = {
      {"x", target.activations(), x.columns(mine.begin, mine.size()), out.columns(mine.begin, mine.size())}};
  if (deferred) problem.operands.push_back(output("sums", DType::F32, squares));
  if (spec.scope == GroupNormScope::AllRanks) {
    problem.operands.push_back({"sums", DType::F32, Values(rows, groups, NAN), {}, true, Memory::Collective});
  }
  problem.set_up = [=](Stage& stage) -> Apply {
    const float* weights = spec.weight ? stage.rig.floats(weight.columns(mine.begin, mine.size())) : nullptr;
    return [=](Ops& ops, const Step&, const std::vector<Matrix>& m) {
      ops.group_norm({m[0], spec.group_width, mine.begin, kEpsilon, weights, spec.scope,
                      m.size() > 1 ? m[1] : Matrix{}});
    };
  };
  return problem;
}

}  // namespace lockstep::test
