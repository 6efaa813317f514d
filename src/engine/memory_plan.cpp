#include "engine/memory_plan.h"

#include <algorithm>

#include "core/error.h"
#include "core/log.h"
#include "core/resource_limits.h"

namespace lockstep {
namespace {

constexpr int64_t kLongestRecurrentSequence = 1 << 24;
constexpr int64_t kShortestUsefulCache = 64;  // Tokens.
constexpr int64_t kMostPageEntries = 1 << 18;
constexpr int64_t kIdleTokensOnCpu = 8192;  // A GPU's cache is committed anyway, so it keeps all that fit.

int64_t longest_sequence(const PlanQuestion& q) {
  const int64_t model = q.source.info().max_positions;
  const int64_t most = model > 0 ? model : kLongestRecurrentSequence;
  return q.options.max_length > 0 ? std::min(most, q.options.max_length) : most;
}

StepLimits step_limits(const PlanQuestion& q, int64_t batch, int64_t rows) {
  const int64_t positions = longest_sequence(q);
  const int64_t pages = q.source.info().heads > 0 ? ceil_div(positions, kPageTokens) : 0;
  // Scoring a prompt takes a row of logits for each token, however small the batch.
  const int64_t outputs = std::min(rows, std::max<int64_t>(batch, 128));
  return {.rows = rows,
          .runs = batch,
          .outputs = outputs,
          .choices = 2 * outputs,
          .positions = positions,
          .page_entries = std::max(pages, std::min(pages * batch, kMostPageEntries))};
}

MemoryPlan plan_without_cache(const PlanQuestion& q, const StepLimits& limits, int tensor_rank, int stage) {
  MemoryPlan plan;
  plan.layout.rank = tensor_rank;
  plan.layout.ranks = q.sizes.tensor;
  plan.layout.stage = stage;
  plan.layout.stages = q.sizes.stages;
  const bool asked = q.options.quantization != Quantization::None;
  plan.layout.quantization = asked ? q.options.quantization : q.source.info().stored_quantization;
  plan.layout.limits = limits;
  plan.needs = q.source.needs(q.backend, plan.layout);
  plan.workspace_bytes = q.backend.workspace_bytes(plan.needs.workload);
  plan.max_length = limits.positions;
  plan.scheduler = {.limits = limits,
                    .cache = {.kind = plan.needs.page_bytes > 0 ? CacheKind::Pages : CacheKind::Slots,
                              .prefix_reuse = q.options.prefix_reuse},
                    .micro_batches = q.sizes.stages,
                    .fixed_batches = q.options.fixed_batches};
  return plan;
}

// The rank that has room for the fewest blocks, with that number; it is negative if the rest does not fit.
MemoryPlan tightest_rank(const PlanQuestion& q, const StepLimits& limits) {
  std::optional<MemoryPlan> tightest;
  double fewest = 0;
  for (int stage = 0; stage < q.sizes.stages; ++stage) {
    for (int rank = 0; rank < q.sizes.tensor; ++rank) {
      MemoryPlan plan = plan_without_cache(q, limits, rank, stage);
      const double blocks = static_cast<double>(q.budget - plan.total_bytes()) / block_bytes(plan.needs);
      if (tightest && blocks >= fewest) continue;
      fewest = blocks;
      tightest = std::move(plan);
    }
  }
  tightest->scheduler.cache.blocks = static_cast<int32_t>(std::clamp<double>(fewest, -1, INT32_MAX));
  return *tightest;
}

int64_t fewest_blocks(const MemoryPlan& plan) {
  const SchedulerOptions& options = plan.scheduler;
  if (options.cache.kind == CacheKind::Slots)
    return options.limits.runs + (options.cache.prefix_reuse ? 1 : 0);
  return ceil_div(std::min(plan.max_length, kShortestUsefulCache), kPageTokens);
}

// Whether the scratch memory has left the cache a fair share; if not, smaller steps are the better plan.
bool is_balanced(const MemoryPlan& plan) {
  const int64_t one_sequence = ceil_div(plan.max_length, kPageTokens);
  return plan.scheduler.cache.kind == CacheKind::Slots || plan.scheduler.cache.blocks >= one_sequence ||
         plan.cache_bytes() >= 8 * plan.needs.scratch_bytes;
}

// Takes no more of the `room` for blocks than the batch can use.
void size_cache(MemoryPlan& plan, int64_t room, bool gpu) {
  CacheOptions& cache = plan.scheduler.cache;
  const int64_t batch = plan.scheduler.limits.runs;
  int64_t active = batch;
  int64_t idle = std::max<int64_t>(4, batch / 2);
  if (cache.kind == CacheKind::Pages) {
    // Admitting a sequence wants a spare page for each that runs.
    active = batch * (ceil_div(plan.max_length, kPageTokens) + 1);
    idle = std::min(active, kIdleTokensOnCpu / kPageTokens);
    plan.cache_sets_length = room * kPageTokens < plan.max_length;
    plan.max_length = std::min(plan.max_length, room * kPageTokens);
  }
  cache.blocks = static_cast<int32_t>(std::min(room, active + (cache.prefix_reuse ? idle : 0)));
  cache.idle_blocks = gpu ? cache.blocks : static_cast<int32_t>(idle);
}

}  // namespace

int64_t free_for_one_rank(const Backend& backend, int64_t sharers) {
  const int64_t share = backend.free_bytes() / sharers;
  return backend.is_gpu() ? share : std::min(share, reservable_bytes());
}

int64_t usable_bytes(int64_t free_bytes, bool gpu) {
  // NCCL, graphs and the driver take memory of their own; on a host, so does everything else.
  const int64_t reserve =
      gpu ? free_bytes / 20 + std::min<int64_t>(512 << 20, free_bytes / 4) : free_bytes / 10;
  return free_bytes - reserve;
}

std::optional<MemoryPlan> fit_memory(const PlanQuestion& q, int tensor_rank, int stage) {
  int64_t batch = q.options.max_batch > 0 ? q.options.max_batch : (q.gpu ? 768 : 64);
  int64_t rows =
      q.options.step_tokens > 0 ? q.options.step_tokens : std::max<int64_t>(batch, q.gpu ? 4096 : 512);
  batch = std::min(batch, rows);
  rows = std::min(rows, batch * longest_sequence(q));
  for (;;) {
    const StepLimits limits = step_limits(q, batch, rows);
    const MemoryPlan tightest = tightest_rank(q, limits);
    const int64_t room = tightest.scheduler.cache.blocks;
    if (room >= fewest_blocks(tightest) && (rows == 1 || is_balanced(tightest))) {
      MemoryPlan plan = plan_without_cache(q, limits, tensor_rank, stage);
      size_cache(plan, room, q.gpu);
      return plan;
    }
    if (rows == 1) return std::nullopt;
    // Shrink whichever takes more: the batch's state slots, or the step's scratch memory.
    if (batch > 1 && batch * tightest.needs.slot_bytes > tightest.needs.scratch_bytes) {
      batch = batch * 7 / 8;
    } else {
      rows /= 2;
      batch = std::min(batch, rows);
    }
  }
}

bool fits_memory(const PlanQuestion& q) {
  try {
    q.source.check_rank_count(q.sizes.tensor);
    return fit_memory(q, 0, 0).has_value();
  } catch (const Error&) {
    return false;
  }
}

std::string explain_misfit(const PlanQuestion& q) {
  MemoryPlan least = tightest_rank(q, step_limits(q, 1, 1));
  least.scheduler.cache.blocks = static_cast<int32_t>(fewest_blocks(least));
  std::string ways;
  const auto suggest = [&](const std::string& way) { ways += (ways.empty() ? "" : "; ") + way; };

  PlanQuestion wider = q;
  for (++wider.sizes.tensor; wider.sizes.tensor <= 64; ++wider.sizes.tensor) {
    if (!fits_memory(wider)) continue;
    suggest(fmt::format("{} ranks with this much memory each (mpirun -n {})", wider.sizes.tensor,
                        wider.sizes.tensor * q.sizes.stages * q.sizes.replicas));
    break;
  }
  // Matrices, which are nearly all of the weights, take half the room in 16 bits.
  if (q.backend.dtype() == DType::F32 && least.layout.quantization == Quantization::None &&
      least.total_bytes() - least.needs.weight_bytes * 49 / 100 <= q.budget) {
    suggest("--dtype fp16 or bf16");
  }
  for (const Quantization quantization : {Quantization::Int8, Quantization::Int4}) {
    RunOptions smaller = q.options;
    smaller.quantization = quantization;
    if (fits_memory({q.source, q.backend, smaller, q.sizes, q.budget, q.gpu})) {
      suggest(fmt::format("--quantize {}", name_of(quantization)));
    }
  }
  return fmt::format(
      "the model does not fit: in {} on {} rank(s), each needs at least {} (weights {}, cache {}, scratch "
      "{}) "
      "and may use {}{}. {}",
      name_of(q.backend.dtype()), q.sizes.tensor * q.sizes.stages, format_bytes(least.total_bytes()),
      format_bytes(least.needs.weight_bytes), format_bytes(least.cache_bytes()),
      format_bytes(least.scratch_bytes()), format_bytes(q.budget),
      q.budget == q.options.memory_limit ? " (--memory-limit)" : "",
      ways.empty() ? "No rank count or format would fit it in that much" : "What would fit: " + ways);
}

MemoryPlan agree_on_memory(World& world, RankLayout& layout, const ModelSource& source,
                           const Backend& backend, const RunOptions& options,
                           const std::function<void(const std::string&)>& tell) {
  const std::vector<std::string> pools = world.all().all_gather(backend.memory_pool());
  const int64_t my_free = free_for_one_rank(backend, std::ranges::count(pools, pools[world.rank()]));
  std::vector<int64_t> free(world.size());
  world.all().all_gather(&my_free, free.data(), sizeof(my_free));
  int64_t budget = usable_bytes(std::ranges::min(free), backend.is_gpu());
  if (options.memory_limit > budget) {
    tell(fmt::format(
        "--memory-limit is {}, but each rank can use only {}, which leaves a reserve of the {} free",
        format_bytes(options.memory_limit), format_bytes(budget), format_bytes(std::ranges::min(free))));
  } else if (options.memory_limit > 0) {
    budget = options.memory_limit;
  }

  const PlanQuestion question{source, backend, options, layout.sizes(), budget, backend.is_gpu()};
  const std::optional<MemoryPlan> plan =
      fit_memory(question, layout.tensor().rank(), layout.pipeline().rank());
  if (!plan) throw Error(explain_misfit(question));

  const std::string mine =
      fmt::format("memory plan, rank {}: weights {}, cache {}, scratch {}; {} free before loading",
                  world.rank(), format_bytes(plan->needs.weight_bytes), format_bytes(plan->cache_bytes()),
                  format_bytes(plan->scratch_bytes()), format_bytes(my_free));
  for (const std::string& line : world.all().all_gather(mine)) tell(line);
  tell(fmt::format("up to {} sequences in flight and {} tokens a step", plan->scheduler.limits.runs,
                   plan->scheduler.limits.rows));
  if (plan->cache_sets_length) {
    log::warn("the cache holds {} tokens, fewer than the model's {}; longer requests will get an error",
              plan->max_length, plan->scheduler.limits.positions);
  }
  return *plan;
}

}  // namespace lockstep
