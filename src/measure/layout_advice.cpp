#include "measure/layout_advice.h"

#include "backend/cpu/cpu_backend.h"
#include "core/error.h"
#include "engine/runtime/memory_plan.h"

namespace lockstep {
namespace {

// Empty if the model cannot be split that way, or does not fit.
std::string layout_row(const PlanQuestion& question, const Cluster& cluster) {
  const LayoutSizes& sizes = question.sizes;
  if (sizes.stages > question.source.info().layers || !fits_memory(question)) return "";
  int64_t most_weights = 0;
  double bytes_per_token = 0;  // A token passes the stages in turn, and their tensor ranks side by side.
  double layer_flops = 0;
  MemoryPlan plan;
  for (int stage = 0; stage < sizes.stages; ++stage) {
    plan = fit_memory(question, 0, stage).value();
    most_weights = std::max(most_weights, plan.needs.weight_bytes);
    for (const MatrixShape& shape : plan.needs.layer_gemms) {
      bytes_per_token += question.backend.memory().packed_bytes(shape);
      layer_flops += 2.0 * shape.rows * shape.cols * sizes.tensor;
    }
  }
  bytes_per_token += question.backend.memory().packed_bytes(plan.needs.head_gemm);
  const int64_t pages = plan.scheduler.cache.groups[CacheKind::Pages].blocks;
  const std::string room = pages > 0 ? fmt::format("{} tokens", pages * kPageTokens)
                                     : fmt::format("{} sequences", plan.scheduler.limits.runs);
  return fmt::format("  {:<24}{:>14}{:>20}{:>16.0f}{:>12.0f}\n",
                     fmt::format("--tp {} --pp {} --dp {}", sizes.tensor, sizes.stages, sizes.replicas),
                     format_bytes(most_weights), room, cluster.gigabytes_per_s * 1e9 / bytes_per_token,
                     cluster.gpus * cluster.teraflops * 1e12 / layer_flops);
}

}  // namespace

std::string advise_layouts(const ModelSource& source, const RunOptions& options, const Cluster& cluster) {
  // The CPU back end stands in for sizes: its weights and cache take what a GPU's do, to within padding.
  const std::unique_ptr<Backend> sizer =
      make_cpu_backend({.dtype = options.dtype.value_or(DType::F16), .kv_type = options.kv_type});
  PlanQuestion question{
      source, *sizer, options, {}, usable_bytes(cluster.bytes_each, kCudaCapabilities), kCudaCapabilities};
  const auto gpus = static_cast<int>(cluster.gpus);
  std::string rows;
  for (int tensor = 1; tensor <= gpus; ++tensor) {
    for (int stages = 1; tensor * stages <= gpus; ++stages) {
      question.sizes = {tensor, stages, gpus / (tensor * stages)};
      if (gpus % (tensor * stages) == 0) rows += layout_row(question, cluster);
    }
  }
  const std::string title = fmt::format("layouts for {} GPU(s) of {} in {}", gpus,
                                        format_bytes(cluster.bytes_each), name_of(sizer->info().dtype));
  if (rows.empty()) {
    question.sizes = {};
    return fmt::format("{}: none; {}\n", title, explain_misfit(question));
  }
  return fmt::format(
      "{}:\n  {:<24}{:>14}{:>20}{:>16}{:>12}\n{}The last two columns, in tokens/s, are a roofline estimate "
      "and no "
      "measurement: they assume {:.0f} GB/s and {:.0f} TFLOP/s a GPU, and free communication.\n",
      title, "layout", "weights a GPU", "cache a replica", "batch-1 decode", "prefill", rows,
      cluster.gigabytes_per_s, cluster.teraflops);
}

}  // namespace lockstep
