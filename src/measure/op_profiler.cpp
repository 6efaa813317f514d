#include "measure/op_profiler.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

namespace lockstep {
namespace {

// Of one row's product with a weight, if that is held in integers.
double integer_flops_of(const MatrixShape& shape) {
  const bool integer = shape.format.is_quantized() && shape.format.element != Quantization::Fp8;
  return integer ? 2.0 * shape.rows * shape.cols : 0;
}

}  // namespace

double OpCost::matmul_seconds(const Ceilings& ceilings) const {
  if (ceilings.integer_matmul_ops == 0) return flops / ceilings.matmul_flops;
  return (flops - integer_flops) / ceilings.matmul_flops + integer_flops / ceilings.integer_matmul_ops;
}

double OpCost::floor_seconds(const Ceilings& ceilings) const {
  return std::max(bytes / ceilings.read_bytes_per_s, matmul_seconds(ceilings));
}

Ops& OpProfiler::begin_step(const Batch& batch) {
  batch_ = &batch;
  tokens_ += std::ssize(batch.tokens);
  return *this;
}

OpCost& OpProfiler::measure(const std::string& name, double bytes, double flops,
                            const std::function<void()>& op) {
  backend_.executor().synchronize();
  const double start = now_seconds();
  op();
  backend_.executor().synchronize();
  const double seconds = now_seconds() - start;

  auto cost = std::ranges::find(costs_, name, &OpCost::name);
  if (cost == costs_.end()) cost = costs_.insert(cost, {name});
  ++cost->calls;
  cost->seconds += seconds;
  cost->bytes += bytes;
  cost->flops += flops;
  return *cost;
}

// Leaves out the padding of a back end's packed layout, since reading that is avoidable work.
double OpProfiler::weight_bytes(const MatrixShape& shape) const {
  return shape.rows * (shape.format.is_quantized() ? shape.format.row_bytes(shape.cols)
                                                   : shape.cols * size_of(backend_.info().dtype));
}

void OpProfiler::embed(const Step& step, const EmbedArgs& args) {
  measure("embed", weight_bytes({step.rows, args.table.shape.cols, args.table.shape.format}), 0,
          [&] { backend_.ops().embed(step, args); });
}

void OpProfiler::linear(const LinearArgs& args) {
  const MatrixShape& shape = args.weight.shape;
  OpCost& cost = measure(fmt::format("linear {} to {}", shape.cols, shape.rows), weight_bytes(shape),
                         2.0 * args.in.rows * shape.rows * shape.cols, [&] { backend_.ops().linear(args); });
  cost.integer_flops += args.in.rows * integer_flops_of(shape);
}

void OpProfiler::add_norm(const Step& step, const AddNormArgs& args) {
  measure("add_norm", args.out.cols * sizeof(float), 0, [&] { backend_.ops().add_norm(step, args); });
}

void OpProfiler::attention(const Step& step, const AttentionArgs& args) {
  double cached = 0;
  double pairs = 0;
  for (const Run& run : batch_->runs) {
    const int64_t end = run.position + run.length;
    cached += end - first_visible(run.position, args.window);
    for (int64_t position = run.position; position < end; ++position)
      pairs += position + 1 - first_visible(position, args.window);
  }
  measure("attention", cached * backend_.memory().page_bytes(args.kv_heads, args.head_dim) / kPageTokens,
          4 * pairs * args.heads * args.head_dim, [&] { backend_.ops().attention(step, args); });
}

void OpProfiler::causal_conv(const Step& step, const ConvArgs& args) {
  const double values = (args.taps + step.run_count * (args.taps - 1.0)) * args.in.cols;
  measure("causal_conv", values * sizeof(float), 0, [&] { backend_.ops().causal_conv(step, args); });
}

void OpProfiler::selective_scan(const Step& step, const SelectiveScanArgs& args) {
  const MatrixShape& shape = args.dt_weight.shape;
  const double values = (1.0 + step.run_count) * args.x.cols * args.b.cols;
  OpCost& cost =
      measure("selective_scan", values * sizeof(float) + weight_bytes(shape),
              2.0 * step.rows * shape.rows * shape.cols, [&] { backend_.ops().selective_scan(step, args); });
  cost.integer_flops += step.rows * integer_flops_of(shape);
}

void OpProfiler::ssd_scan(const Step& step, const SsdScanArgs& args) {
  const double state = static_cast<double>(args.x.cols) * args.state_size;
  measure("ssd_scan", step.run_count * state * sizeof(float), 4 * step.rows * state,
          [&] { backend_.ops().ssd_scan(step, args); });
}

void OpProfiler::delta_scan(const Step& step, const DeltaScanArgs& args) {
  const double state = static_cast<double>(args.v.cols) * args.key_dim;
  measure("delta_scan", step.run_count * state * sizeof(float), 6 * step.rows * state,
          [&] { backend_.ops().delta_scan(step, args); });
}

void OpProfiler::gate(const GateArgs& args) {
  measure("gate", 0, 0, [&] { backend_.ops().gate(args); });
}

void OpProfiler::route(const RouteArgs& args) {
  const double weights = static_cast<double>(args.routing.experts) * args.in.cols;
  measure("route", weights * sizeof(float), 2 * args.in.rows * weights, [&] { backend_.ops().route(args); });
}

// Only the experts that some row has chosen need be read.
void OpProfiler::mix_experts(const MixExpertsArgs& args) {
  std::vector<ExpertChoice> choices(args.in.rows * args.routing.chosen);
  backend_.memory().download(choices.data(), args.routing.choices,
                             std::ssize(choices) * sizeof(ExpertChoice));
  std::set<int32_t> used;
  for (const ExpertChoice& choice : choices) used.insert(choice.expert);
  const MixtureShape shape = args.shape();
  OpCost& cost =
      measure("mix_experts", std::ssize(used) * (weight_bytes(shape.up) + weight_bytes(shape.down)),
              2.0 * std::ssize(choices) * (shape.up.rows * shape.up.cols + shape.down.rows * shape.down.cols),
              [&] { backend_.ops().mix_experts(args); });
  cost.integer_flops += std::ssize(choices) * (integer_flops_of(shape.up) + integer_flops_of(shape.down));
}

void OpProfiler::group_norm(const GroupNormArgs& args) {
  measure("group_norm", args.x.cols * sizeof(float), 0, [&] { backend_.ops().group_norm(args); });
}

void OpProfiler::gather_rows(const Step& step, const GatherArgs& args) {
  measure("gather_rows", 0, 0, [&] { backend_.ops().gather_rows(step, args); });
}

void OpProfiler::sample(const Matrix& logits, const SampleBatch& batch) {
  measure("sample", 0, 0, [&] { backend_.sampler().sample(logits, batch); });
}

}  // namespace lockstep
