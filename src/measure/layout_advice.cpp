#include "measure/layout_advice.h"

#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "core/error.h"
#include "engine/runtime/memory_plan.h"

namespace lockstep {
namespace {

// The CPU back end stands in for sizes: its weights and cache take what a GPU's do, to within padding. It
// cannot round to fp8, so int8 stands in for such weights, and fp16 for such a cache, at twice its size.
struct StandIn {
  StandIn(const RunOptions& asked, DType native_dtype)
      : options(asked),
        fp8_weights(asked.quantization == Quantization::Fp8),
        cache_factor(asked.kv_type == KvType::Fp8 ? 2 : 1) {
    if (fp8_weights) options.quantization = Quantization::Int8;
    if (cache_factor > 1) options.kv_type = KvType::F16;
    backend =
        make_cpu_backend({.dtype = options.dtype, .native_dtype = native_dtype, .kv_type = options.kv_type});
  }

  RunOptions options;
  bool fp8_weights;  // Whose products are twice as fast.
  int64_t cache_factor;
  std::unique_ptr<Backend> backend;
};

struct Option {
  LayoutCosts costs;
  int64_t most_weights = 0;
  int64_t max_length = 0;
  std::optional<double> job_seconds;  // None without a job, or if its longest request would not fit.

  std::string flags() const {
    return fmt::format("--tp {} --pp {} --dp {}", costs.sizes.tensor, costs.sizes.stages,
                       costs.sizes.replicas);
  }
};

StageCosts costs_of(const PlanQuestion& question, const MemoryPlan& plan, const StandIn& stand_in) {
  const DeviceMemory& memory = question.backend.memory();
  const ModelLayout& layout = plan.layout;
  const Range layers = split_evenly(question.source.info().layers, layout.stages, layout.stage);
  StageCosts costs{.layers = layers.size(),
                   .state_bytes_per_sequence = 1.0 * plan.needs.block_bytes[CacheKind::Slots]};
  costs.full.bytes_per_token =
      1.0 * plan.needs.block_bytes[CacheKind::Pages] / kPageTokens / stand_in.cache_factor;
  costs.windowed.bytes_per_token =
      1.0 * plan.needs.block_bytes[CacheKind::Window] / kPageTokens / stand_in.cache_factor;
  for (const LayerSpec& layer :
       std::span(question.source.spec().layers).subspan(layers.begin, layers.size())) {
    costs.sums += layer.mixer && layer.feed_forward && !layer.parallel ? 2 : 1;
    if (const auto* attention = layer.find_attention()) {
      (attention->window > 0 ? costs.windowed : costs.full).flops_per_pair +=
          4.0 * attention->heads_of(layout.rank, layout.ranks).size() * attention->head_dim;
    }
  }
  for (const MatrixShape& shape : plan.needs.layer_gemms) {
    costs.weight_bytes += memory.packed_bytes(shape);
    costs.flops_per_token +=
        (stand_in.fp8_weights || shape.format == kFp8ByRow ? 1.0 : 2.0) * shape.rows * shape.cols;
  }
  for (const auto& [experts, chosen, up, down] : plan.needs.layer_mixtures) {
    costs.mixtures.push_back(
        {1.0 * experts * (memory.packed_bytes(up) + memory.packed_bytes(down)), 1.0 * chosen / experts});
    costs.flops_per_token += 2.0 * chosen * (up.rows * up.cols + down.rows * down.cols);
  }
  if (layout.stage + 1 == layout.stages) {
    costs.head_bytes = memory.packed_bytes(plan.needs.head_gemm);
    costs.head_flops_per_token = 2.0 * plan.needs.head_gemm.rows * plan.needs.head_gemm.cols;
  }
  return costs;
}

// Nothing if the model cannot be split that way, or does not fit.
std::optional<Option> consider(const PlanQuestion& question, const StandIn& stand_in) {
  const ModelInfo& model = question.source.info();
  if (question.sizes.stages > model.layers || !fits_memory(question)) return std::nullopt;
  Option option{
      {.sizes = question.sizes, .residual_bytes_per_token = 2.0 * model.width, .window = model.window}};
  for (int stage = 0; stage < question.sizes.stages; ++stage) {
    // Of shares that cannot be even, the last rank has a largest.
    const MemoryPlan plan = fit_memory(question, question.sizes.tensor - 1, stage).value();
    option.costs.stages.push_back(costs_of(question, plan, stand_in));
    option.costs.limits = plan.scheduler.limits;
    option.costs.cache_tokens = stand_in.cache_factor * plan.shared_tokens();
    option.costs.window_tokens =
        stand_in.cache_factor * plan.scheduler.cache.groups[CacheKind::Window].blocks * kPageTokens;
    option.most_weights = std::max(option.most_weights, plan.needs.weight_bytes);
    option.max_length =
        std::min(stand_in.cache_factor * plan.max_length, longest_sequence(model, question.options));
  }
  return option;
}

std::string format_hours(double seconds) {
  const double hours = seconds / 3600;
  return fmt::format("{:.{}f}", hours,
                     std::clamp(2 - static_cast<int>(std::floor(std::log10(hours))), 0, 9));  // Three digits.
}

std::string row_of(const Option& option, const Cluster& cluster, bool has_job) {
  const LayoutCosts& costs = option.costs;
  double bytes_per_token = 0;  // A token passes the stages in turn, and their tensor ranks side by side.
  double flops_per_token = 0;
  for (const StageCosts& stage : costs.stages) {
    bytes_per_token += stage.weight_bytes_read(1) + stage.head_bytes;
    flops_per_token += stage.flops_per_token * costs.sizes.tensor;
  }
  const std::string room = costs.cache_tokens > 0 ? fmt::format("{} tokens", costs.cache_tokens)
                                                  : fmt::format("{} sequences", costs.limits.runs);
  const std::string hours = option.job_seconds ? format_hours(*option.job_seconds) : "too small";
  return fmt::format("  {:<24}{:>14}{:>20}{:>16.0f}{:>12.0f}{}\n", option.flags(),
                     format_bytes(option.most_weights), room, cluster.gigabytes_per_s * 1e9 / bytes_per_token,
                     cluster.gpus * cluster.teraflops * 1e12 / flops_per_token,
                     has_job ? fmt::format("{:>12}", hours) : "");
}

std::string recommendation(const std::vector<Option>& options, const JobSize& job, const Cluster& cluster) {
  const Option& best = *std::ranges::min_element(
      options, {}, [](const Option& option) { return option.job_seconds.value_or(INFINITY); });
  if (!best.job_seconds) {
    return fmt::format(
        "No layout's cache holds the longest request, of {} tokens. Try --kv-dtype fp8, --quantize or more "
        "GPUs.\n",
        job.longest_sequence);
  }
  return fmt::format(
      "Recommended: mpirun -q -n {} lockstep generate {} ...\nEstimate: {} hours ({}), without loading. It "
      "assumes {:.0f}% of those rates, and {:.0f} GB/s "
      "between the {} GPUs of a host. It has not been checked against a GPU.\n",
      cluster.gpus, best.flags(), format_hours(*best.job_seconds), format_duration(*best.job_seconds),
      100 * kAssumedEfficiency, cluster.link_gigabytes_per_s, std::min(cluster.gpus, cluster.gpus_per_host));
}

}  // namespace

std::string advise_layouts(const ModelSource& source, const RunOptions& options, const Cluster& cluster,
                           const std::optional<JobSize>& job) {
  const StandIn stand_in(options, source.info().native_dtype());
  PlanQuestion question{source,
                        *stand_in.backend,
                        stand_in.options,
                        {},
                        usable_bytes(cluster.bytes_each, kCudaCapabilities),
                        kCudaCapabilities};
  const auto gpus = static_cast<int>(cluster.gpus);
  std::vector<Option> fitting;
  for (int tensor = 1; tensor <= gpus; ++tensor) {
    for (int stages = 1; tensor * stages <= gpus; ++stages) {
      question.sizes = {tensor, stages, gpus / (tensor * stages)};
      std::optional<Option> option =
          gpus % (tensor * stages) == 0 ? consider(question, stand_in) : std::nullopt;
      if (!option) continue;
      if (job && job->longest_sequence <= option->max_length)
        option->job_seconds = estimate_seconds(*job, option->costs, cluster);
      fitting.push_back(std::move(*option));
    }
  }
  std::string text =
      fmt::format("layouts for {} GPU(s) of {} in {}:", gpus, format_bytes(cluster.bytes_each),
                  options.quantization != Quantization::None ? name_of(options.quantization)
                                                             : name_of(stand_in.backend->info().dtype));
  if (fitting.empty()) {
    question.sizes = {};
    return fmt::format("{} none; {}\n", text, explain_misfit(question));
  }
  text += fmt::format("\n  {:<24}{:>14}{:>20}{:>16}{:>12}{}\n", "layout", "weights a GPU", "cache a replica",
                      "batch-1 decode", "prefill", job ? "   job hours" : "");
  for (const Option& option : fitting) text += row_of(option, cluster, job.has_value());
  text += fmt::format(
      "Decode and prefill, in tokens/s, are a roofline estimate and no measurement: they assume {:.0f} GB/s "
      "and {:.0f} TFLOP/s a GPU, and free communication.\n",
      cluster.gigabytes_per_s, cluster.teraflops);
  return text +
         (job ? recommendation(fitting, *job, cluster)
              : "Give --input FILE for one recommended layout, and an estimate of that job's hours.\n");
}

}  // namespace lockstep
