#pragma once

#include "engine/run_options.h"
#include "engine/scheduler.h"
#include "parallel/layout.h"

namespace lockstep {

// One page or one slot: a model has one kind of cache.
inline int64_t block_bytes(const ModelNeeds& needs) { return needs.page_bytes + needs.slot_bytes; }

// How one rank uses its memory. The batch, the limits and the number of blocks are the same on all ranks.
struct MemoryPlan {
  ModelLayout layout;
  ModelNeeds needs;
  int64_t workspace_bytes = 0;
  SchedulerOptions scheduler;
  int64_t max_length = 0;
  bool cache_sets_length = false;

  int64_t scratch_bytes() const { return needs.scratch_bytes + workspace_bytes; }
  int64_t cache_bytes() const { return scheduler.cache.blocks * block_bytes(needs); }
  int64_t total_bytes() const { return needs.weight_bytes + scratch_bytes() + cache_bytes(); }
};

// What is to be fitted where. Planning takes no memory and talks to no rank.
struct PlanQuestion {
  const ModelSource& source;
  const Backend& backend;
  const RunOptions& options;
  LayoutSizes sizes;
  int64_t budget = 0;  // Bytes for each rank.
  bool gpu = false;    // Which defaults apply.
};

// A rank's share of a device's free memory, within the limits of its own process.
int64_t free_for_one_rank(const Backend& backend, int64_t sharers);

// The part of a device's free memory that a plan may take.
int64_t usable_bytes(int64_t free_bytes, bool gpu);

// The plan with the largest batch, up to the options' or the default, that fits every rank; for one of them.
std::optional<MemoryPlan> fit_memory(const PlanQuestion& question, int tensor_rank, int stage);

// False too where the model cannot be split that way, or the back end lacks the format.
bool fits_memory(const PlanQuestion& question);

// For when nothing fits: what the least plan takes, and which rank counts and formats would fit.
std::string explain_misfit(const PlanQuestion& question);

// Collective. Tells each rank's plan, a line at a time, or throws with explain_misfit().
MemoryPlan agree_on_memory(World& world, RankLayout& layout, const ModelSource& source,
                           const Backend& backend, const RunOptions& options,
                           const std::function<void(const std::string&)>& tell);

}  // namespace lockstep
