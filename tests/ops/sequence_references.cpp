// The ops that look back along a sequence.
#include "ops/sequence_references.h"

#include <algorithm>
#include <cmath>

namespace lockstep::test {
namespace {

double silu(double x) { return x / (1 + std::exp(-x)); }
double softplus(double x) { return x > 40 ? x : std::log1p(std::exp(x)); }
double square(double x) { return x * x; }

Values rotary_table(int64_t positions, int64_t rotary_dim, double base) {
  Values table(positions, rotary_dim);
  for (int64_t p = 0; p < positions; ++p) {
    for (int64_t i = 0; i < rotary_dim; i += 2) {
      const double angle = static_cast<double>(p) * std::pow(base, -static_cast<double>(i) / rotary_dim);
      table(p, i) = round_to(DType::F32, std::cos(angle));
      table(p, i + 1) = round_to(DType::F32, std::sin(angle));
    }
  }
  return table;
}

// `turns` has each row's cosines and sines.
Values rotated(Values x, const Values& turns, const AttentionSpec& spec) {
  const bool adjacent = spec.pairs == RotaryPairs::Adjacent;
  for (int64_t r = 0; r < x.rows; ++r) {
    for (int64_t head = 0; head < x.cols; head += spec.head_dim) {
      for (int64_t i = 0; i < spec.rotary_dim / 2; ++i) {
        double& first = x(r, head + (adjacent ? 2 * i : i));
        double& second = x(r, head + (adjacent ? 2 * i + 1 : i + spec.rotary_dim / 2));
        const double cos = turns(r, 2 * i);
        const double sin = turns(r, 2 * i + 1);
        const double new_first = first * cos - second * sin;
        second = first * sin + second * cos;
        first = new_first;
      }
    }
  }
  return x;
}

// Queries, keys, probabilities and values may each be rounded by `rounding`. Those errors are independent,
// so they add as squares.
Expected attend(const Values& q, const Values& k, const Values& v, const std::vector<int>& positions,
                const Values& key_bias, const Values& sinks, const AttentionSpec& spec, double scale,
                double rounding) {
  Expected out(q.rows, q.cols);
  const int64_t dim = spec.head_dim;
  for (int64_t r = 0; r < q.rows; ++r) {
    const int64_t seen =
        spec.window > 0 ? std::min<int64_t>(positions[r] + 1, spec.window) : positions[r] + 1;
    const int64_t first = r + 1 - seen;
    const double noise = rounding + kFp32Noise + roundoff(DType::F32) * std::sqrt(dim + seen);
    for (int64_t h = 0; h < spec.heads; ++h) {
      const int64_t kv = h / (spec.heads / spec.kv_heads) * dim;
      std::vector<double> weights(seen);
      std::vector<double> score_squares(seen);
      for (int64_t t = 0; t < seen; ++t) {
        for (int64_t i = 0; i < dim; ++i) {
          const double term = scale * q(r, h * dim + i) * k(first + t, kv + i);
          weights[t] += term;
          score_squares[t] += term * term;
        }
        if (spec.score_cap > 0) weights[t] = spec.score_cap * std::tanh(weights[t] / spec.score_cap);
        if (spec.key_bias) weights[t] += key_bias(h, positions[first + t]);
      }
      if (!sinks.data.empty()) weights.push_back(sinks(0, h));  // Its value is zero, so only the sum sees it.
      const double largest = std::ranges::max(weights);
      double sum = 0;
      for (double& weight : weights) sum += weight = std::exp(weight - largest);
      for (int64_t i = 0; i < dim; ++i) {
        double mean = 0;
        for (int64_t t = 0; t < seen; ++t) mean += weights[t] / sum * v(first + t, kv + i);
        double squares = mean * mean;
        for (int64_t t = 0; t < seen; ++t) {
          const double value = v(first + t, kv + i);
          // The constant stands for values so small that FP8 holds them with fewer digits.
          squares +=
              square(weights[t] / sum) * (score_squares[t] * square(value - mean) + square(value) + 1e-4);
        }
        out.value(r, h * dim + i) = mean;
        out.slack(r, h * dim + i) = 4 * noise * std::sqrt(squares);
      }
    }
  }
  return out;
}

// One element of a scan's state.
struct State {
  double value = 0;
  double error = 0;    // The most that errors in dt and in fp32 arithmetic can have added.
  double squares = 0;  // Of the terms that make up the value.

  void advance(double dt, double dt_error, double a, double input) {
    const double decay = std::exp(dt * a);
    const double kept = std::abs(decay * value);
    error = decay * error + dt_error * (std::abs(a) * kept + std::abs(input)) +
            kFp32Noise * (kept + std::abs(dt * input));
    value = decay * value + dt * input;
    squares = decay * decay * squares + square(dt * input);
  }
};

// Sums a scan's output for one token and channel.
struct Readout {
  double value = 0;
  double error = 0;
  double squares = 0;

  void add(const State& state, double c) {
    value += state.value * c;
    error += (state.error + kFp32Noise * std::abs(state.value)) * std::abs(c);
    squares += state.squares * c * c;
  }

  void store(Expected& out, int64_t row, int64_t col, double skip, double z, double term_roundoff,
             double out_roundoff) const {
    out.value(row, col) = (value + skip) * silu(z);
    out.slack(row, col) =
        (error + 8 * term_roundoff * std::sqrt(squares) + kFp32Noise * std::abs(skip)) * std::abs(silu(z)) +
        2 * (out_roundoff + kFp32Noise) * std::abs(out.value(row, col));
  }
};

// Mostly small steps, so that the state remembers; one step so large that a naive softplus overflows.
Values dt_biases(Random& random, int64_t count) {
  Values biases = random.values(1, count, -5, 0);
  if (count > 2) biases(0, 2) = 100;
  return biases;
}

}  // namespace

Problem attention_problem(const Target& target, const Lengths& lengths, const AttentionSpec& spec) {
  return attention_problem(target, lengths, spec, {});
}

Problem attention_problem(const Target& target, const Lengths& lengths, const AttentionSpec& spec,
                          const std::vector<float>& sinks) {
  Random random(spec.head_dim);
  const int64_t rows = total(lengths);
  const std::vector<int> positions = positions_of(lengths);
  const auto draw = [&](int64_t heads) {
    Values values = random.values(rows, heads * spec.head_dim, -1, 1, target.dtype);
    for (int64_t r = lengths[0]; r < rows; ++r) {
      if (positions[r] < spec.shared_prefix) values.copy_row(r, values, positions[r]);
    }
    return values;
  };
  const Values q = draw(spec.heads);
  const Values k = draw(spec.kv_heads);
  const Values v = draw(spec.kv_heads);
  const Values table = rotary_table(std::ranges::max(lengths), spec.rotary_dim, 100);
  const Values long_table = rotary_table(spec.long_table ? table.rows : 0, spec.rotary_dim, 7);
  Values turns(rows, spec.rotary_dim);
  for (int64_t r = 0, sequence = -1; r < rows && spec.rotary_dim > 0; ++r) {
    if (positions[r] == 0) ++sequence;
    turns.copy_row(r, spec.long_table && is_long(sequence) ? long_table : table, positions[r]);
  }
  // Far from zero, as ALiBi's are late in a sequence.
  const Values key_bias = random.values(spec.key_bias ? spec.heads : 0, table.rows, 1000, 1004);
  Values sink_row(1, std::ssize(sinks));
  std::ranges::copy(sinks, sink_row.data.begin());
  const auto scale = static_cast<float>(spec.sharpness / std::sqrt(spec.head_dim));
  const double kv_roundoff = !spec.kv_type                 ? 0
                             : spec.kv_type == KvType::Fp8 ? kFp8Roundoff
                                                           : roundoff(static_cast<DType>(*spec.kv_type));
  const Expected out = attend(rotated(q, turns, spec), rotated(k, turns, spec), v, positions, key_bias,
                              sink_row, spec, scale, std::max(kv_roundoff, roundoff(target.dtype)));

  Problem problem{.lengths = lengths,
                  .workload = {.head_dim = spec.head_dim},
                  .shared_prefix = spec.shared_prefix,
                  .window = spec.window};
  const DType dtype = target.activations();
  problem.operands = {{"k", dtype, k, {}, true}, {"v", dtype, v, {}, true}, {"q", dtype, q, out}};
  problem.set_up = [=](Stage& stage) -> Apply {
    const float* angles = stage.rig.floats(table);
    const float* long_angles = stage.rig.floats(long_table);
    const float* biases = stage.rig.floats(key_bias);
    const float* sink_scores = stage.rig.floats(sink_row);
    const CacheView cache = stage.pages(stage.rig->memory().page_bytes(spec.kv_heads, spec.head_dim));
    return [=](Ops& ops, const Step& step, const std::vector<Matrix>& m) {
      ops.attention(step, {m[2], m[0], m[1], spec.heads, spec.kv_heads, spec.head_dim, scale, spec.rotary_dim,
                           spec.pairs, angles, cache, long_angles, spec.window, spec.score_cap, biases,
                           key_bias.cols, sink_scores});
    };
  };
  return problem;
}

Problem conv_problem(const Target& target, const Lengths& lengths, const ConvSpec& spec) {
  Random random(spec.channels);
  const std::vector<int> positions = positions_of(lengths);
  const Values in = random.values(total(lengths), spec.channels, -2, 2, target.dtype);
  const Values weight = random.values(spec.taps, spec.channels, -1, 1);
  const Values bias = random.values(spec.bias ? 1 : 0, spec.channels, -1, 1);
  Expected out(in.rows, in.cols);
  for (int64_t r = 0; r < in.rows; ++r) {
    for (int64_t c = 0; c < in.cols; ++c) {
      double sum = spec.bias ? bias(0, c) : 0;
      double magnitude = std::abs(sum);
      for (int64_t back = 0; back < spec.taps && back <= positions[r]; ++back) {
        const double term = weight(spec.taps - 1 - back, c) * in(r - back, c);
        sum += term;
        magnitude += std::abs(term);
      }
      out.value(r, c) = silu(sum);
      out.slack(r, c) = 2 * kFp32Noise * magnitude + roundoff(target.activations()) * std::abs(silu(sum));
    }
  }

  Problem problem{.lengths = lengths};
  problem.operands = {{"in", target.activations(), in}, output("out", target.activations(), out)};
  problem.set_up = [=](Stage& stage) -> Apply {
    const float* weights = stage.rig.floats(weight);
    const float* biases = stage.rig.floats(bias);
    const CacheView window = stage.slots(state_bytes(spec.taps - 1, spec.channels));
    return [=](Ops& ops, const Step& step, const std::vector<Matrix>& m) {
      ops.causal_conv(step, {m[0], weights, biases, spec.taps, window, m[1]});
    };
  };
  return problem;
}

Problem selective_scan_problem(const Target& target, const Lengths& lengths, const SelectiveScanSpec& spec) {
  Random random(spec.channels);
  const int64_t rows = total(lengths);
  const std::vector<int> positions = positions_of(lengths);
  const Values x = random.values(rows, spec.channels, -1, 1, target.dtype);
  const Values z = random.values(rows, spec.channels, -3, 3, target.dtype);
  const Values dt_low = random.values(rows, spec.dt_rank, -1, 1, target.dtype);
  const Values b = random.values(rows, spec.state_size, -1, 1, target.dtype);
  const Values c = random.values(rows, spec.state_size, -1, 1, target.dtype);
  const double bound = 2 / std::sqrt(spec.dt_rank);
  const Weights dt_weight(random.values(spec.channels, spec.dt_rank, -bound, bound, target.dtype),
                          target.dtype);
  const Values dt_bias = dt_biases(random, spec.channels);
  const Values a = random.values(spec.state_size, spec.channels, -3, -0.05);
  const Values d = random.values(1, spec.channels, -1, 1);

  Expected out(rows, spec.channels);
  const DType dtype = target.activations();
  std::vector<State> states;
  for (int64_t channel = 0; channel < spec.channels; ++channel) {
    for (int64_t r = 0; r < rows; ++r) {
      if (positions[r] == 0) states.assign(spec.state_size, {});
      double product = 0;
      for (int64_t i = 0; i < spec.dt_rank; ++i) product += dt_weight.values(channel, i) * dt_low(r, i);
      const double raw = product + dt_bias(0, channel);
      const double dt = softplus(raw);
      // dt may be stored as an activation at any stage. The slope of softplus is below both dt and 1.
      const double raw_error = (roundoff(dtype) + kFp32Noise) * (std::abs(product) + std::abs(raw) + 1);
      const double dt_error = std::min(dt, 1.0) * raw_error + roundoff(dtype) * dt + kFp32Noise / 4;
      Readout readout;
      for (int64_t n = 0; n < spec.state_size; ++n) {
        states[n].advance(dt, dt_error, a(n, channel), b(r, n) * x(r, channel));
        readout.add(states[n], c(r, n));
      }
      readout.store(out, r, channel, d(0, channel) * x(r, channel), z(r, channel), 0, roundoff(dtype));
    }
  }

  Problem problem{.lengths = lengths, .workload = {.gemms = {dt_weight.shape}}};
  problem.operands = {{"x", dtype, x}, {"z", dtype, z}, {"dt_low", dtype, dt_low},
                      {"b", dtype, b}, {"c", dtype, c}, output("out", dtype, out)};
  problem.set_up = [=](Stage& stage) -> Apply {
    const PackedMatrix packed = stage.rig.pack(dt_weight);
    const float* biases = stage.rig.floats(dt_bias);
    const float* rates = stage.rig.floats(a);
    const float* skips = stage.rig.floats(d);
    const CacheView state = stage.slots(state_bytes(spec.state_size, spec.channels));
    return [=](Ops& ops, const Step& step, const std::vector<Matrix>& m) {
      ops.selective_scan(step, {m[0], m[1], m[2], m[3], m[4], packed, biases, rates, skips, state, m[5]});
    };
  };
  return problem;
}

Problem ssd_scan_problem(const Target& target, const Lengths& lengths, const SsdScanSpec& spec) {
  Random random(spec.head_dim);
  const int64_t rows = total(lengths);
  const int64_t width = spec.heads * spec.head_dim;
  const int64_t groups = ceil_div(spec.head_offset + spec.heads, spec.heads_per_group);
  const std::vector<int> positions = positions_of(lengths);
  const Values x = random.values(rows, width, -1, 1, target.dtype);
  const Values z = random.values(rows, width, -3, 3, target.dtype);
  const Values raw_dt = random.values(rows, spec.heads, -1, 1, target.dtype);
  const Values b = random.values(rows, groups * spec.state_size, -1, 1, target.dtype);
  const Values c = random.values(rows, groups * spec.state_size, -1, 1, target.dtype);
  const Values dt_bias = dt_biases(random, spec.heads);
  const Values a = random.values(1, spec.heads, -2, -0.05);
  const Values d = random.values(1, spec.heads, -1, 1);
  const float dt_min = spec.clamp ? 0.05F : 0;
  const float dt_max = spec.clamp ? 0.2F : INFINITY;

  Expected out(rows, width);
  const DType dtype = target.activations();
  // A chunked scan rounds its terms to multiply them as matrices, and takes decays from running sums.
  const double term_roundoff = roundoff(dtype) + 4 * kFp32Noise;
  std::vector<State> states;
  for (int64_t col = 0; col < width; ++col) {
    const int64_t head = col / spec.head_dim;
    const int64_t group = (spec.head_offset + head) / spec.heads_per_group * spec.state_size;
    for (int64_t r = 0; r < rows; ++r) {
      if (positions[r] == 0) states.assign(spec.state_size, {});
      const double dt = std::clamp<double>(softplus(raw_dt(r, head) + dt_bias(0, head)), dt_min, dt_max);
      Readout readout;
      for (int64_t n = 0; n < spec.state_size; ++n) {
        states[n].advance(dt, kFp32Noise * (2 * dt + 0.25), a(0, head), b(r, group + n) * x(r, col));
        readout.add(states[n], c(r, group + n));
      }
      readout.store(out, r, col, d(0, head) * x(r, col), z(r, col), term_roundoff, roundoff(dtype));
    }
  }

  Problem problem{.lengths = lengths};
  problem.operands = {{"x", dtype, x}, {"z", dtype, z}, {"dt", dtype, raw_dt},
                      {"b", dtype, b}, {"c", dtype, c}, output("out", dtype, out)};
  problem.set_up = [=](Stage& stage) -> Apply {
    const float* biases = stage.rig.floats(dt_bias);
    const float* rates = stage.rig.floats(a);
    const float* skips = stage.rig.floats(d);
    const CacheView state = stage.slots(spec.heads * state_bytes(spec.state_size, spec.head_dim));
    return [=](Ops& ops, const Step& step, const std::vector<Matrix>& m) {
      ops.ssd_scan(
          step, {m[0], m[1], m[2], m[3], m[4], spec.heads, spec.head_dim, spec.state_size,
                 spec.heads_per_group, spec.head_offset, biases, dt_min, dt_max, rates, skips, state, m[5]});
    };
  };
  return problem;
}

}  // namespace lockstep::test
