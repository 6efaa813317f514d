#include "ops/delta_references.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

namespace lockstep::test {
namespace {

using Vector = std::vector<double>;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double softplus(double x) { return x > 40 ? x : std::log1p(std::exp(x)); }
double square(double x) { return x * x; }
double dot(const Vector& x, const Vector& y) {
  return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
}

Vector head_of(const Values& all, int64_t row, int64_t head, int64_t dim) {
  const auto first = all.data.begin() + row * all.cols + head * dim;
  return {first, first + dim};
}

Vector normalized(Vector x, double divisor = 1) {
  const double norm = std::sqrt(dot(x, x) + kDeltaNormEpsilon);
  for (double& value : x) value /= norm * divisor;
  return x;
}

// How far roundings can move what a query reads from a column of the state. They are independent, so they add
// as squares. An error in the state fades as its contents do: by decay, and as later keys overwrite it.
class StateErrors {
 public:
  explicit StateErrors(int64_t key_dim) : covariance_(key_dim, Vector(key_dim)) {}

  // The token's own errors are `along_key`, and `everywhere` in each element.
  void advance(const Vector& k, double decay, double beta, double along_key, double everywhere) {
    const Vector overlap = times(k);
    const double kept = decay * decay;
    const double added = kept * beta * beta * dot(k, overlap) + square(along_key);
    for (size_t m = 0; m < k.size(); ++m) {
      for (size_t n = 0; n < k.size(); ++n) {
        double& entry = covariance_[m][n];
        entry = kept * (entry - beta * (k[m] * overlap[n] + overlap[m] * k[n])) + added * k[m] * k[n];
      }
      covariance_[m][m] += square(everywhere);
    }
    for (auto& [key, squares] : recent_) squares *= kept;
    recent_.emplace_back(k, square(along_key));
    if (recent_.size() > kUncorrectedTokens) recent_.pop_front();
  }

  double squares_read_by(const Vector& q) const {
    double sum = std::abs(dot(q, times(q)));
    for (const auto& [key, squares] : recent_) sum += squares * square(dot(q, key));
    return sum;
  }

 private:
  // In a chunked scan, only the keys of later chunks overwrite an error.
  static constexpr size_t kUncorrectedTokens = 32;

  Vector times(const Vector& x) const {
    Vector product;
    product.reserve(x.size());
    for (const Vector& row : covariance_) product.push_back(dot(row, x));
    return product;
  }

  std::vector<Vector> covariance_;
  std::deque<std::pair<Vector, double>> recent_;
};

struct DeltaInputs {
  Values q, k, v, dt, beta, dt_bias, a;
};

// `directions` has three rows, which the queries share with the keys.
Values draw_keys(Random& random, int64_t rows, const Values& directions, const DeltaScanSpec& spec,
                 DType dtype) {
  Values keys = random.values(rows, directions.cols, -1, 1);
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t choice = random.below(3);
    const double length =
        random.below(8) == 0 ? 0 : std::ldexp(60000, -5 * static_cast<int>(random.below(8)));
    for (int64_t c = 0; c < keys.cols; ++c) {
      double& value = keys(r, c);
      if (spec.keys == DeltaKeys::NearlyEqual) value = directions(0, c) + value / 64;
      if (spec.keys == DeltaKeys::Repeated) value = directions(choice, c);
      if (spec.keys == DeltaKeys::AnyLength) value *= length;
      value = round_to(dtype, value);
    }
  }
  return keys;
}

DeltaInputs draw_inputs(int64_t rows, const DeltaScanSpec& spec, DType dtype) {
  Random random(spec.key_dim);
  const Values directions = random.values(3, spec.key_heads * spec.key_dim, -1, 1);
  DeltaInputs in{
      draw_keys(random, rows, directions, spec, dtype),
      draw_keys(random, rows, directions, spec, dtype),
      random.values(rows, spec.heads * spec.value_dim, -spec.largest_value, spec.largest_value, dtype),
      random.values(rows, spec.heads, -1, 1, dtype),
      random.values(rows, spec.heads, spec.mean_beta - 3, spec.mean_beta + 3, dtype),
      random.values(1, spec.heads, -5, -2),
      random.values(1, spec.heads, -1, -0.05)};
  for (int64_t j = 0; j < spec.heads; ++j) {
    if (spec.decay == DeltaDecay::None) in.a(0, j) = 0;
    if (spec.decay == DeltaDecay::Strong) {
      in.dt_bias(0, j) = 100;  // A naive softplus overflows.
      in.a(0, j) = j % 2 == 0 ? -0.125 : -0x1p124;
    }
  }
  for (double& dt : in.dt.data) {
    if (spec.decay == DeltaDecay::Sudden && random.below(20) == 0) dt = 0x1p15;
  }
  return in;
}

// One value head, over the rows of one sequence. `dtype` is that of the activations.
void scan_head(const DeltaInputs& in, const DeltaScanSpec& spec, int64_t j, Range rows, DType dtype,
               Expected& out) {
  // A chunked scan rounds the state and what it adds to it, to multiply them as matrices.
  const double noise = roundoff(dtype) + 2 * kFp32Noise;
  const double underflow = dtype == DType::F16 ? 0x1p-23 : 0;
  const int64_t key_head = j / (spec.heads / spec.key_heads);
  std::vector<Vector> columns(spec.value_dim, Vector(spec.key_dim));
  StateErrors errors(spec.key_dim);
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    const Vector q = normalized(head_of(in.q, r, key_head, spec.key_dim), std::sqrt(spec.key_dim));
    const Vector k = normalized(head_of(in.k, r, key_head, spec.key_dim));
    const Vector v = head_of(in.v, r, j, spec.value_dim);
    const double decay = std::exp(in.a(0, j) * softplus(in.dt(r, j) + in.dt_bias(0, j)));
    const double beta = sigmoid(in.beta(r, j));
    double largest = 0;
    for (int64_t p = 0; p < spec.value_dim; ++p) {
      Vector& h = columns[p];
      for (double& value : h) value *= decay;
      const double recalled = dot(k, h);
      for (int64_t n = 0; n < spec.key_dim; ++n) h[n] += k[n] * beta * (v[p] - recalled);
      largest = std::max({largest, std::abs(v[p]), std::abs(recalled)});
    }
    errors.advance(k, decay, beta, noise * beta * largest + underflow, kFp32Noise * largest / 4);
    const double carried = errors.squares_read_by(q);
    for (int64_t p = 0; p < spec.value_dim; ++p) {
      const double value = dot(q, columns[p]);
      double squares = carried + square(noise * value);
      for (int64_t n = 0; n < spec.key_dim; ++n)
        squares += square(q[n] * (noise * std::abs(columns[p][n]) + underflow));
      out.value(r, j * spec.value_dim + p) = value;
      out.slack(r, j * spec.value_dim + p) = 4 * std::sqrt(squares);
    }
  }
}

}  // namespace

Problem delta_scan_problem(const Target& target, const Lengths& lengths, const DeltaScanSpec& spec) {
  const DeltaInputs in = draw_inputs(total(lengths), spec, target.dtype);
  const DType dtype = target.activations();
  Expected out(in.v.rows, in.v.cols);
  int64_t first_row = 0;
  for (const int length : lengths) {
    for (int64_t j = 0; j < spec.heads; ++j)
      scan_head(in, spec, j, {first_row, first_row + length}, dtype, out);
    first_row += length;
  }

  Problem problem{.lengths = lengths};
  problem.operands = {{"q", dtype, in.q},   {"k", dtype, in.k},       {"v", dtype, in.v},
                      {"dt", dtype, in.dt}, {"beta", dtype, in.beta}, output("out", dtype, out)};
  problem.set_up = [spec, dt_bias = in.dt_bias, a = in.a](Stage& stage) -> Apply {
    const float* biases = stage.rig.floats(dt_bias);
    const float* rates = stage.rig.floats(a);
    const CacheView state = stage.slots(spec.heads * state_bytes(spec.key_dim, spec.value_dim));
    return [=](Ops& ops, const Step& step, const std::vector<Matrix>& m) {
      ops.delta_scan(step, {m[0], m[1], m[2], m[3], m[4], spec.key_heads, spec.heads, spec.key_dim,
                            spec.value_dim, biases, rates, state, m[5]});
    };
  };
  return problem;
}

Problem gate_problem(const Target& target, const Lengths& lengths, int64_t width, bool by_silu) {
  Random random(width);
  const Values x = random.values(total(lengths), width, -2, 2, target.dtype);
  Values gate = random.values(x.rows, width, -8, 8, target.dtype);
  // Their exponentials are past fp32's range.
  gate.data.front() = -1024;
  gate.data.back() = 1024;
  const DType dtype = target.activations();
  Expected out(x.rows, width);
  for (size_t i = 0; i < x.data.size(); ++i) {
    out.value.data[i] = x.data[i] * sigmoid(gate.data[i]) * (by_silu ? gate.data[i] : 1);
    out.slack.data[i] = (roundoff(dtype) + 4 * kFp32Noise) * std::abs(out.value.data[i]);
  }

  Problem problem{.lengths = lengths};
  problem.operands = {{"gate", dtype, gate}, {"x", dtype, x, out}};
  problem.set_up = [by_silu](Stage&) -> Apply {
    return
        [by_silu](Ops& ops, const Step&, const std::vector<Matrix>& m) { ops.gate({m[1], m[0], by_silu}); };
  };
  return problem;
}

}  // namespace lockstep::test
