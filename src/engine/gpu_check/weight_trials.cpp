// The ops that read a large matrix. Their weights and inputs repeat, so that the GPU works at its real sizes
// while the CPU works out only one period.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "engine/gpu_check/comparison.h"
#include "engine/gpu_check/periods.h"
#include "engine/gpu_check/trials.h"

namespace lockstep {
namespace {

// FP8 operands are exact here, but tensor cores keep only 13 fraction bits while they add such products.
constexpr double kFp8ProductTolerance = 0x1p-5;

// A tuning entry serves a power of two and the sizes below it, and cuBLASLt chooses its kernel by the size.
std::vector<TrialStep> steps_of_each_size(int64_t most_rows, int64_t most_sequences) {
  std::set<int64_t> prompt_sizes;
  std::set<int64_t> decode_sizes;
  for (int64_t rows = 1; rows <= row_bucket(most_rows); rows *= 2) {
    prompt_sizes.insert({std::min(rows * 5 / 8 + 1, most_rows), std::min(rows, most_rows)});
    decode_sizes.insert(std::min({rows, most_rows, most_sequences}));
  }
  std::vector<TrialStep> steps;
  steps.reserve(prompt_sizes.size() + 2 * decode_sizes.size());
  for (const int64_t rows : prompt_sizes) steps.push_back(prompt_step(rows));
  for (const int64_t rows : decode_sizes) steps.insert(steps.end(), 2, replayable_step(rows));
  return steps;
}

class LinearTrial {
 public:
  LinearTrial(const TrialSetting& setting, const LinearArgs& call)
      : setting_(setting),
        call_(call),
        random_(setting.ranks.rank()),
        weights_(call.weight.shape, 2 / std::sqrt(static_cast<float>(call.in.cols)), random_),
        inputs_(fp8() ? random_.fp8_rows(kInputPeriod, call.in.cols, 2)
                      : random_.between(kInputPeriod * call.in.cols, -2, 2)),
        bias_(random_.between(kWeightPeriod, -1, 1)) {
    if (call.weight.input_order == nullptr) return;
    order_ = random_order(call.in.cols, call.weight.shape.cols, random_);
    // Powers of two, so that the scaled inputs are exact in any dtype.
    input_scales_.resize(call.weight.input_scales != nullptr ? order_.size() : 0);
    for (float& scale : input_scales_) scale = random_.below(2) == 0 ? 0.5F : 1.0F;
  }

  double run() {
    const Floats expected = expected_rows();
    Backend& gpu = setting_.gpu;
    gpu.prepare(setting_.workload);
    TrialMemory memory(gpu);
    LinearArgs args = call_;
    args.out = memory.matrix_like(call_.out, call_.reduce ? Memory::Collective : Memory::Scratch);
    args.in = memory.matrix_like(call_.in);
    args.weight = memory.weights(weights_, weights_.shape());
    if (!order_.empty()) args.weight.input_order = memory.integers(order_);
    if (!input_scales_.empty()) args.weight.input_scales = memory.floats(input_scales_);
    if (call_.bias != nullptr) args.bias = memory.floats(whole_bias());
    memory.write(args.in, inputs_);
    // In a model a kernel follows the sum over ranks at once, and may start early. So a norm does here, and
    // its residual, which is a copy of the sum, is the result.
    std::optional<AddNormArgs> next;
    if (setting_.ranks.size() > 1) {
      const Matrix singles{nullptr, DType::F32, args.out.rows, args.out.cols, args.out.stride};
      next = {.delta = args.out,
              .first = true,
              .residual = memory.matrix_like(singles),
              .epsilon = 1,
              .weight = memory.floats(Floats(args.out.cols, 1)),
              .out = memory.matrix_like(
                  {nullptr, gpu.info().activation_dtype, singles.rows, singles.cols, singles.stride})};
    }

    const double tolerance = std::max(tolerance_for(gpu.info().dtype), fp8() ? kFp8ProductTolerance : 0);
    Comparison comparison(tolerance, setting_.ranks);
    for (const TrialStep& step : steps_of_each_size(call_.in.rows, setting_.workload.limits.runs)) {
      const int64_t rows = std::ssize(step.batch.tokens);
      const Matrix result = (next ? next->residual : args.out).first_rows(rows);
      memory.spoil(args.out.first_rows(rows));
      if (next) memory.spoil(result);
      gpu.variants().forget_kernels();
      gpu.executor().run(step.batch, step.replayable, [&](const Step& padded) {
        LinearArgs sized = args;
        sized.in.rows = sized.out.rows = padded.rows;
        gpu.ops().linear(sized);
        if (!next) return;
        next->delta.rows = next->residual.rows = next->out.rows = padded.rows;
        gpu.ops().add_norm(padded, *next);
      });
      compare(result, expected, comparison);
      comparison.end_step(step.description());
    }
    return comparison.share_of_tolerance();
  }

 private:
  bool fp8() const { return call_.weight.shape.format == kFp8ByRow; }
  bool has_bias_at(int64_t row) const { return row >= call_.bias_from; }

  Floats whole_bias() const {
    Floats bias(call_.weight.shape.rows);
    for (int64_t row = 0; row < std::ssize(bias); ++row)
      bias[row] = has_bias_at(row) ? bias_[row % kWeightPeriod] : 0;
    return bias;
  }

  Floats multiply_on_cpu(Activation activation, bool biased) const {
    return multiply_period(setting_.cpu, in_order(inputs_, order_, input_scales_), weights_,
                           biased && call_.bias != nullptr ? bias_ : Floats(),
                           {.activation = activation, .reduce = call_.reduce, .cap = call_.cap});
  }

  // One period of whole rows.
  Floats expected_rows() const {
    const Floats activated = multiply_on_cpu(call_.activation, true);
    const Floats plain =
        call_.activation_from > 0 ? multiply_on_cpu(Activation::None, has_bias_at(0)) : Floats();
    const int64_t period = std::ssize(activated) / kInputPeriod;
    Floats rows;
    rows.reserve(kInputPeriod * call_.out.cols);
    for (int64_t row = 0; row < kInputPeriod; ++row) {
      for (int64_t col = 0; col < call_.out.cols; ++col)
        rows.push_back((col < call_.activation_from ? plain : activated)[row * period + col % period]);
    }
    return rows;
  }

  // A step's output may be a gigabyte. Most periods have the very bits of the one before, and need no
  // arithmetic.
  void compare(const Matrix& out, const Floats& expected, Comparison& comparison) const {
    const int64_t row_bytes = out.stride * size_of(out.dtype);
    std::vector<char> period;
    std::vector<char> previous;
    Floats found(out.cols);
    for (int64_t first = 0; first < out.rows; first += kInputPeriod, period.swap(previous)) {
      const int64_t rows = std::min(kInputPeriod, out.rows - first);
      period.resize(rows * row_bytes);
      setting_.gpu.memory().download(period.data(), out.row(first), std::ssize(period));
      if (period == previous) continue;
      for (int64_t row = 0; row < rows; ++row) {
        convert(&period[row * row_bytes], out.dtype, found.data(), DType::F32, out.cols);
        comparison.compare_row(first + row, found, std::span(expected).subspan(row * out.cols, out.cols));
      }
    }
  }

  const TrialSetting& setting_;
  const LinearArgs& call_;
  RandomValues random_;
  RepeatingWeights weights_;
  Floats inputs_;  // One period, as is the bias.
  Floats bias_;
  std::vector<int32_t> order_;  // These two are as in PackedMatrix, or empty.
  Floats input_scales_;
};

}  // namespace

TrialStep prompt_step(int64_t rows) {
  return {{.tokens = std::vector<int32_t>(rows), .runs = {{.length = static_cast<int32_t>(rows)}}}};
}

TrialStep replayable_step(int64_t rows) {
  TrialStep step{{.tokens = std::vector<int32_t>(rows)}, true};
  for (int32_t row = 0; row < rows; ++row) {
    step.batch.runs.push_back({.first_row = row, .length = 1, .slot = row});
    step.batch.output_rows.push_back(row);
  }
  return step;
}

std::vector<int32_t> random_order(int64_t inputs, int64_t cols, RandomValues& random) {
  std::vector<int32_t> order(cols, -1);
  std::iota(order.begin(), order.begin() + inputs, 0);
  for (int64_t col = cols - 1; col > 0; --col) std::swap(order[col], order[random.below(col + 1)]);
  return order;
}

Floats in_order(const Floats& inputs, const std::vector<int32_t>& order, const Floats& scales) {
  if (order.empty()) return inputs;
  const int64_t cols = std::ssize(inputs) / kInputPeriod;
  Floats ordered;
  for (int64_t row = 0; row < kInputPeriod; ++row) {
    for (size_t col = 0; col < order.size(); ++col) {
      const float input = order[col] < 0 ? 0 : inputs[row * cols + order[col]];
      ordered.push_back(scales.empty() ? input : input * scales[col]);
    }
  }
  return ordered;
}

Floats multiply_period(Backend& cpu, const Floats& inputs, const RepeatingWeights& weights,
                       const Floats& bias, LinearArgs options) {
  const MatrixShape shape{kWeightPeriod, weights.shape().cols};
  const int64_t cols = is_gate(options.activation) ? kWeightPeriod / 2 : kWeightPeriod;
  cpu.prepare({.limits = {.rows = kInputPeriod, .runs = 1, .outputs = 1, .samples = 1},
               .vocab = 1,
               .gemms = {shape}});
  TrialMemory memory(cpu);
  options.in = memory.matrix_like({nullptr, DType::F32, kInputPeriod, shape.cols, shape.cols});
  options.weight = memory.weights(weights, shape);
  options.bias = bias.empty() ? nullptr : memory.floats(bias);
  options.out = memory.matrix_like({nullptr, DType::F32, kInputPeriod, cols, cols}, Memory::Collective);
  memory.write(options.in, inputs);
  cpu.executor().run(prompt_step(kInputPeriod).batch, false, [&](const Step&) { cpu.ops().linear(options); });
  return memory.read(options.out);
}

double try_linear(const TrialSetting& setting, const LinearArgs& call) {
  return LinearTrial(setting, call).run();
}

// The right rows are simply the table's, so this needs no CPU.
double try_embed(const TrialSetting& setting, const EmbedArgs& call) {
  Backend& gpu = setting.gpu;
  const Workload& workload = setting.workload;
  gpu.prepare(workload);
  RandomValues random(0);
  const RepeatingWeights table(call.table.shape, 2, random);
  TrialMemory memory(gpu);
  const EmbedArgs args{memory.weights(table, table.shape()), call.first_token, memory.matrix_like(call.out)};

  // Each step's first token is read on the device from the latest sample, as in a step that runs ahead.
  const auto chosen = static_cast<int32_t>(workload.vocab - 1);
  const Matrix logits = memory.matrix_like({nullptr, DType::F32, 1, workload.vocab, workload.vocab});
  Floats rising(workload.vocab);
  std::iota(rising.begin(), rising.end(), 0.0F);
  memory.write(logits, rising);
  gpu.sampler().sample(logits, {.requests = {SampleRequest{}}});
  SampleResults unused;
  gpu.sampler().collect(unused);

  Comparison comparison(tolerance_for(gpu.info().dtype), setting.ranks);
  for (TrialStep& step : make_trial_steps(workload.limits, false, {0, workload.vocab}, 3).steps) {
    std::vector<int32_t>& tokens = step.batch.tokens;
    tokens[0] = chosen;
    Floats expected;
    for (const int32_t token : tokens) {
      const int64_t row = token - call.first_token;
      expected.resize(expected.size() + args.out.cols);  // Other ranks' tokens give zeros.
      if (row >= 0 && row < table.shape().rows)
        std::ranges::copy(table.row(row), expected.end() - args.out.cols);
    }
    tokens[0] = sampled_token(0);
    const Matrix out = args.out.first_rows(std::ssize(tokens));
    memory.spoil(out);
    gpu.executor().run(step.batch, step.replayable, [&](const Step& padded) {
      gpu.ops().embed(padded, {args.table, args.first_token, args.out.first_rows(padded.rows)});
    });
    comparison.compare_rows(memory.read(out), expected, out.cols);
    comparison.end_step(step.description());
  }
  return comparison.share_of_tolerance();
}

}  // namespace lockstep
