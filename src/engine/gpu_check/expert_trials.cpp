// The two ops of a mixture of experts. As in weight_trials.cpp, their operands repeat, so that the GPU works
// at its real sizes while the CPU works out only one period.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "engine/gpu_check/comparison.h"
#include "engine/gpu_check/periods.h"
#include "engine/gpu_check/trials.h"

namespace lockstep {
namespace {

// A back end chooses its kernels by how many rows an expert has on average, and none changes above this.
constexpr int64_t kMostMeanRows = 64;
constexpr int64_t kLeastTopRows = 150;  // An expert that all these rows choose needs more than one tile.

// Sizes triple, which meets each kernel. Decode steps run plainly, are recorded, and are replayed.
std::vector<TrialStep> steps_for(const Routing& routing, int64_t most_rows, int64_t most_sequences) {
  const int64_t top =
      std::min(most_rows, std::max(kLeastTopRows, kMostMeanRows * routing.experts / routing.chosen));
  std::vector<TrialStep> steps;
  for (int64_t rows = 1; rows < top; rows *= 3) steps.push_back(prompt_step(rows));
  steps.push_back(prompt_step(top));
  for (const int64_t rows : {3, 24})
    steps.insert(steps.end(), 3, replayable_step(std::min({rows, most_rows, most_sequences})));
  return steps;
}

// A Routing on the host.
struct Choices {
  std::vector<ExpertChoice> choices;
  Floats shared_weights;  // One for each row, whether or not they are in use.

  Choices(const Routing& routing, int64_t rows) : choices(rows * routing.chosen), shared_weights(rows) {}

  int64_t choice_bytes() const { return std::ssize(choices) * int64_t{sizeof(ExpertChoice)}; }

  void upload(Backend& backend, const Routing& to) const {
    backend.memory().upload(to.choices, choices.data(), choice_bytes());
    if (to.shared_weights != nullptr)
      backend.memory().upload(to.shared_weights, shared_weights.data(), std::ssize(shared_weights) * 4);
  }
  void download(Backend& backend, const Routing& from) {
    backend.memory().download(choices.data(), from.choices, choice_bytes());
    if (from.shared_weights != nullptr)
      backend.memory().download(shared_weights.data(), from.shared_weights, std::ssize(shared_weights) * 4);
  }
};

Routing routing_like(TrialMemory& memory, Routing routing, int64_t rows) {
  routing.choices =
      reinterpret_cast<ExpertChoice*>(memory.allocate(rows * routing.chosen * int64_t{sizeof(ExpertChoice)}));
  if (routing.shared_weights != nullptr)
    routing.shared_weights = reinterpret_cast<float*>(memory.allocate(rows * 4));
  return routing;
}

class RouteTrial {
 public:
  RouteTrial(const TrialSetting& setting, const RouteArgs& call) : setting_(setting), call_(call) {}

  double run() {
    route_on_cpu();
    Backend& gpu = setting_.gpu;
    gpu.prepare(setting_.workload);
    TrialMemory memory(gpu);
    const RouteArgs args = copy_of_call(memory, call_.in);
    Comparison comparison(tolerance_for(DType::F32), setting_.ranks);
    for (const TrialStep& step : steps_for(call_.routing, call_.in.rows, setting_.workload.limits.runs)) {
      Choices found(call_.routing, std::ssize(step.batch.tokens));
      found.upload(gpu, args.routing);  // Zeros, which cannot pass.
      gpu.variants().forget_kernels();
      gpu.executor().run(step.batch, step.replayable, [&](const Step& padded) {
        RouteArgs sized = args;
        sized.in.rows = padded.rows;
        gpu.ops().route(sized);
      });
      found.download(gpu, args.routing);
      for (int64_t row = 0; row < std::ssize(step.batch.tokens); ++row) compare_row(found, row, comparison);
      comparison.end_step(step.description());
    }
    return comparison.share_of_tolerance();
  }

 private:
  // The same operands at every call.
  RouteArgs copy_of_call(TrialMemory& memory, const Matrix& in) const {
    RandomValues random(0);
    const int64_t weight_rows = call_.routing.experts + (call_.routing.shared_weights != nullptr ? 1 : 0);
    const float bound = 2 / std::sqrt(static_cast<float>(in.cols));
    RouteArgs args = call_;
    args.in = memory.matrix_like(in);
    memory.write(args.in, random.between(kInputPeriod * in.cols, -2, 2));
    args.weight = memory.floats(random.between(weight_rows * in.cols, -bound, bound));
    if (call_.choice_bias != nullptr)
      args.choice_bias = memory.floats(random.between(call_.routing.experts, -0.1F, 0.1F));
    if (call_.bias != nullptr) args.bias = memory.floats(bias_);
    args.routing = routing_like(memory, call_.routing, in.rows);
    return args;
  }

  // Rounding may settle a near tie either way. So the logits are also nudged at random, by far more than it
  // could move them, and a row counts only if that never changes its experts.
  void route_on_cpu() {
    constexpr int kNudges = 12;
    constexpr float kNudge = 0x1p-10F;
    Backend& cpu = setting_.cpu;
    const int64_t cols = call_.in.cols;
    cpu.prepare({.limits = {.rows = kInputPeriod, .runs = 1, .outputs = 1, .samples = 1},
                 .vocab = 1,
                 .mixtures = {{call_.routing.experts, call_.routing.chosen, {2, cols}, {cols, 1}}}});
    TrialMemory memory(cpu);
    RouteArgs args = copy_of_call(memory, {nullptr, DType::F32, kInputPeriod, cols, cols});
    const auto route_into = [&](Choices& choices) {
      cpu.executor().run(prompt_step(kInputPeriod).batch, false, [&](const Step&) { cpu.ops().route(args); });
      choices.download(cpu, args.routing);
    };
    route_into(expected_);
    Choices nudged = expected_;
    for (int turn = 0; turn < kNudges; ++turn) {
      Floats bias = random_.between(call_.routing.experts, -kNudge, kNudge);
      for (size_t e = 0; call_.bias != nullptr && e < bias.size(); ++e) bias[e] += bias_[e];
      args.bias = memory.floats(bias);
      route_into(nudged);
      for (size_t i = 0; i < nudged.choices.size(); ++i) {
        if (nudged.choices[i].expert != expected_.choices[i].expert)
          near_tie_.at(i / call_.routing.chosen) = true;
      }
    }
  }

  void compare_row(const Choices& found, int64_t row, Comparison& comparison) const {
    const int64_t like = row % kInputPeriod;
    if (near_tie_.at(like)) return;
    Floats weights = {found.shared_weights[row]};
    Floats expected_weights = {expected_.shared_weights[like]};
    for (int64_t c = 0; c < call_.routing.chosen; ++c) {
      const ExpertChoice choice = found.choices[row * call_.routing.chosen + c];
      const ExpertChoice expected = expected_.choices[like * call_.routing.chosen + c];
      if (choice.expert != expected.expert)
        comparison.note_wrong(
            fmt::format("row {} chose expert {}; expected {}", row, choice.expert, expected.expert));
      weights.push_back(choice.weight);
      expected_weights.push_back(expected.weight);
    }
    comparison.compare_row(row, weights, expected_weights);
  }

  const TrialSetting& setting_;
  const RouteArgs& call_;
  RandomValues random_{1};
  Floats bias_ = random_.between(call_.routing.experts, -1, 1);
  Choices expected_{call_.routing, kInputPeriod};
  std::array<bool, kInputPeriod> near_tie_{};
};

// Expert e is a copy of expert e % kKinds, made on the GPU. So the host holds and multiplies only one period
// of a few matrices, however many experts there are. The choices are made up, and differ in every step.
class MixTrial {
 public:
  MixTrial(const TrialSetting& setting, const MixExpertsArgs& call)
      : setting_(setting), call_(call), random_(setting.ranks.rank()), memory_(setting.gpu), args_(call) {}

  double run() {
    Backend& gpu = setting_.gpu;
    gpu.prepare(setting_.workload);
    args_.out = memory_.matrix_like(call_.out, call_.reduce ? Memory::Collective : Memory::Scratch);
    args_.in = memory_.matrix_like(call_.in);
    args_.routing = routing_like(memory_, call_.routing, call_.in.rows);
    const Floats inputs = random_.between(kInputPeriod * call_.in.cols, -2, 2);
    memory_.write(args_.in, inputs);
    Kinds kinds(std::min(kKinds, call_.routing.experts), inputs);
    kinds = make_matrices(args_.up, kinds, call_.activation, call_.hidden_cols());
    results_ = make_matrices(args_.down, kinds, Activation::None, kWeightPeriod);

    Comparison comparison(tolerance_for(gpu.info().dtype), setting_.ranks);
    const std::vector<TrialStep> steps =
        steps_for(call_.routing, call_.in.rows, setting_.workload.limits.runs);
    // Rows that pad a step have choices too, as they have after route().
    draw_choices(call_.in.rows).upload(gpu, args_.routing);
    for (const TrialStep& step : steps) {
      const Matrix out = args_.out.first_rows(std::ssize(step.batch.tokens));
      const Choices choices = draw_choices(out.rows);
      choices.upload(gpu, args_.routing);
      memory_.write(out,
                    call_.adds_to_out ? repeated(starts_, kWeightPeriod, out.cols) : Floats(out.cols, NAN));
      gpu.variants().forget_kernels();
      gpu.executor().run(step.batch, step.replayable, [&](const Step& padded) {
        MixExpertsArgs sized = args_;
        sized.in.rows = sized.out.rows = padded.rows;
        gpu.ops().mix_experts(sized);
      });
      compare(out, expected_periods(choices), comparison);
      comparison.end_step(step.description());
    }
    return comparison.share_of_tolerance();
  }

 private:
  static constexpr int64_t kKinds = 3;
  using Kinds = std::vector<Floats>;  // kInputPeriod rows for each kind of expert.

  // Widens rows of `period` values to `cols`.
  static Floats repeated(std::span<const float> rows, int64_t period, int64_t cols) {
    Floats wide(std::ssize(rows) / period * cols);
    for (int64_t first = 0; first < cols; first += period) {
      for (int64_t row = 0; row * period < std::ssize(rows); ++row)
        std::copy_n(&rows[row * period], std::min(period, cols - first), &wide[row * cols + first]);
    }
    return wide;
  }

  // Gives `matrices` operands of their own, and returns `result_cols` of each kind's product with its inputs.
  Kinds make_matrices(ExpertMatrices& matrices, const Kinds& inputs, Activation activation,
                      int64_t result_cols) {
    const MatrixShape& shape = matrices.first.shape;
    const int64_t experts = call_.routing.experts;
    const int64_t in_cols = std::ssize(inputs[0]) / kInputPeriod;
    const bool ordered = matrices.first.input_order != nullptr;
    matrices.first.data = memory_.allocate(experts * matrices.stride, Memory::Weights);
    std::vector<int32_t> orders(ordered ? experts * shape.cols : 0);
    Floats biases(matrices.bias != nullptr ? experts * shape.rows : 0);
    Kinds results;
    for (int64_t kind = 0; kind < std::ssize(inputs); ++kind) {
      const RepeatingWeights weights(shape, 2 / std::sqrt(static_cast<float>(in_cols)), random_);
      const Floats bias = random_.between(biases.empty() ? 0 : kWeightPeriod, -1, 1);
      const Floats whole_bias = repeated(bias, kWeightPeriod, shape.rows);
      const std::vector<int32_t> order =
          ordered ? random_order(in_cols, shape.cols, random_) : std::vector<int32_t>();
      std::byte* first = matrices.first.data + kind * matrices.stride;
      weights.pack(setting_.gpu, {first, shape});
      for (int64_t e = kind; e < experts; e += kKinds) {
        if (e > kind)
          setting_.gpu.memory().copy(matrices.first.data + e * matrices.stride, first, matrices.stride);
        std::ranges::copy(order, orders.begin() + e * std::ssize(order));
        std::ranges::copy(whole_bias, biases.begin() + e * std::ssize(whole_bias));
      }
      const Floats period = multiply_period(setting_.cpu, in_order(inputs[kind], order, {}), weights, bias,
                                            {.activation = activation, .cap = call_.cap});
      results.push_back(repeated(period, std::ssize(period) / kInputPeriod, result_cols));
    }
    if (ordered) matrices.first.input_order = memory_.integers(orders);
    if (!biases.empty()) matrices.bias = memory_.floats(biases);
    return results;
  }

  // Most rows choose one favourite expert, so that it has more than a tile's and others may have none.
  Choices draw_choices(int64_t rows) {
    const auto [experts, chosen, unused, shared_weights] = call_.routing;
    Choices drawn(call_.routing, rows);
    const int64_t favourite = random_.below(experts);
    for (int64_t row = 0; row < rows; ++row) {
      const std::span<ExpertChoice> own(&drawn.choices[row * chosen], chosen);
      const Floats weights = random_.between(chosen + 1, 0.25F, 1);
      int64_t expert = random_.below(16) == 0 ? random_.below(experts) : favourite;
      for (int64_t c = 0; c < chosen; ++c, expert = random_.below(experts)) {
        while (std::ranges::count(own.first(c), expert, &ExpertChoice::expert) > 0)
          expert = (expert + 1) % experts;
        own[c] = {static_cast<int32_t>(expert), weights[c]};
      }
      std::ranges::sort(own, {}, &ExpertChoice::expert);
      drawn.shared_weights[row] = shared_weights != nullptr ? weights.back() : 1;
    }
    return drawn;
  }

  // One period of columns for each row. Collective.
  Floats expected_periods(const Choices& drawn) const {
    const int64_t rows = std::ssize(drawn.shared_weights);
    Floats sums(rows * kWeightPeriod);
    for (int64_t row = 0; row < rows; ++row) {
      const auto add = [&](const Floats& period, float weight) {
        for (int64_t col = 0; col < kWeightPeriod; ++col)
          sums[row * kWeightPeriod + col] += weight * period[row % kInputPeriod * kWeightPeriod + col];
      };
      if (call_.adds_to_out) add(starts_, drawn.shared_weights[row]);
      for (int64_t c = 0; c < call_.routing.chosen; ++c) {
        const auto [expert, weight] = drawn.choices[row * call_.routing.chosen + c];
        add(results_[expert % kKinds], weight);
      }
    }
    if (call_.reduce) setting_.ranks.all_reduce_sum(sums.data(), std::ssize(sums));
    return sums;
  }

  void compare(const Matrix& out, const Floats& periods, Comparison& comparison) const {
    constexpr int64_t kRowsAtOnce = 64;
    for (int64_t first = 0; first < out.rows; first += kRowsAtOnce) {
      const int64_t rows = std::min(kRowsAtOnce, out.rows - first);
      const Floats found = memory_.read(out.row_range(first, rows));
      for (int64_t row = 0; row < rows; ++row) {
        const std::span period = std::span(periods).subspan((first + row) * kWeightPeriod, kWeightPeriod);
        comparison.compare_row(first + row, std::span(found).subspan(row * out.cols, out.cols),
                               repeated(period, kWeightPeriod, out.cols));
      }
    }
  }

  const TrialSetting& setting_;
  const MixExpertsArgs& call_;
  RandomValues random_;
  TrialMemory memory_;
  MixExpertsArgs args_;
  Floats starts_ = random_.between(kInputPeriod * kWeightPeriod, -1, 1);  // A shared expert's results.
  Kinds results_;                                                         // One period of columns.
};

}  // namespace

double try_route(const TrialSetting& setting, const RouteArgs& call) {
  return RouteTrial(setting, call).run();
}

double try_mix_experts(const TrialSetting& setting, const MixExpertsArgs& call) {
  return MixTrial(setting, call).run();
}

}  // namespace lockstep
