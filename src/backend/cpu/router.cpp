#include "backend/cpu/router.h"

#include <array>
#include <cmath>
#include <numeric>
#include <span>

namespace lockstep::cpu {
namespace {

using Values = std::array<float, kMaxExperts>;
using Indices = std::array<int32_t, kMaxExperts>;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Begins `order` with the places of the `wanted` highest values, the lower first among equals. NaN counts as
// the highest, so that it reaches the result.
void find_highest(std::span<const float> values, int64_t wanted, Indices& order) {
  const auto key = [&](int32_t i) { return std::isnan(values[i]) ? INFINITY : values[i]; };
  const std::span all(order.data(), values.size());
  std::iota(all.begin(), all.end(), 0);
  std::ranges::partial_sort(all, all.begin() + wanted,
                            [&](int32_t a, int32_t b) { return key(a) != key(b) ? key(a) > key(b) : a < b; });
}

void drop_weaker_groups(const RouteArgs& args, std::span<float> values) {
  const int64_t size = std::ssize(values) / args.groups;
  Values sums;
  Indices order;
  for (int64_t group = 0; group < args.groups; ++group) {
    const std::span members = values.subspan(group * size, size);
    find_highest(members, 2, order);
    sums[group] = members[order[0]] + members[order[1]];
  }
  find_highest(std::span(sums).first(args.groups), args.chosen_groups, order);
  for (int64_t i = args.chosen_groups; i < args.groups; ++i)
    std::ranges::fill(values.subspan(order[i] * size, size), -INFINITY);
}

// The logits become the scores.
void choose(const RouteArgs& args, std::span<float> logits, std::span<ExpertChoice> choices) {
  Values values;
  const std::span ranked = std::span(values).first(logits.size());
  for (size_t i = 0; i < logits.size(); ++i) {
    if (args.bias != nullptr) logits[i] += args.bias[i];
    if (args.by_sigmoid) logits[i] = sigmoid(logits[i]);
    ranked[i] = logits[i] + (args.choice_bias != nullptr ? args.choice_bias[i] : 0);
  }
  if (args.chosen_groups < args.groups) drop_weaker_groups(args, ranked);
  Indices order;
  find_highest(ranked, std::ssize(choices), order);
  if (!args.by_sigmoid) {
    const float highest = logits[order[0]];
    float total = 0;
    for (float& logit : logits) total += logit = std::exp(logit - highest);
    for (float& logit : logits) logit /= total;
  }
  std::sort(order.begin(), order.begin() + std::ssize(choices));
  float chosen_total = 0;
  for (size_t i = 0; i < choices.size(); ++i) chosen_total += logits[order[i]];
  const float factor = args.normalizes ? args.scale / (chosen_total + 1e-20F) : args.scale;
  for (size_t i = 0; i < choices.size(); ++i) choices[i] = {order[i], logits[order[i]] * factor};
}

}  // namespace

int64_t Router::workspace_bytes(const Workload& workload) {
  int64_t outputs = 0;
  for (const MixtureShape& mixture : workload.mixtures) outputs = std::max(outputs, mixture.experts + 1);
  return std::max(workload.limits.rows, workload.limits.outputs) * outputs * size_of(DType::F32);
}

Router::Router(const Kernels& kernels, ThreadPool& pool, const Workload& workload)
    : kernels_(kernels), pool_(pool), logits_(allocate_host(workspace_bytes(workload))) {}

void Router::run(const RouteArgs& args) {
  constexpr int64_t kTaskRows = 12;
  constexpr int64_t kTaskOutputs = 16;
  const Routing& routing = args.routing;
  const int64_t rows = args.in.rows;
  const int64_t outputs = routing.experts + (routing.shared_weights != nullptr ? 1 : 0);
  const Matrix logits{logits_.get(), DType::F32, rows, outputs, outputs};
  const int64_t blocks = ceil_div(outputs, kTaskOutputs);
  pool_.for_each(ceil_div(rows, kTaskRows) * blocks, rows * outputs * args.in.cols / 4,
                 [&](int64_t task, int) {
                   const int64_t row = task / blocks * kTaskRows;
                   const int64_t output = task % blocks * kTaskOutputs;
                   kernels_.router_logits(args.in, args.weight, {row, std::min(rows, row + kTaskRows)},
                                          {output, std::min(outputs, output + kTaskOutputs)}, logits);
                 });
  pool_.for_ranges(rows, rows * outputs * 40, [&](Range part, int) {
    for (int64_t row = part.begin; row < part.end; ++row) {
      float* const own = floats(logits, row);
      choose(args, std::span(own, routing.experts),
             std::span(routing.choices + row * routing.chosen, routing.chosen));
      if (routing.shared_weights != nullptr) routing.shared_weights[row] = sigmoid(own[routing.experts]);
    }
  });
}

}  // namespace lockstep::cpu
