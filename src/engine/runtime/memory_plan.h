#pragma once

#include "engine/run_options.h"
#include "engine/scheduling/scheduler.h"
#include "parallel/layout.h"

namespace lockstep {

// How one rank uses its memory. The batch, the limits and the number of blocks are the same on all ranks.
struct MemoryPlan {
  ModelLayout layout;
  ModelNeeds needs;
  int64_t workspace_bytes = 0;
  SchedulerOptions scheduler;
  int64_t max_length = 0;          // Of a sequence, in tokens.
  bool cache_sets_length = false;  // Memory, not the model, is what bounds max_length.

  int64_t scratch_bytes() const { return needs.scratch_bytes + workspace_bytes; }
  int64_t cache_bytes(CacheKind kind) const {
    return scheduler.cache.groups[kind].blocks * needs.block_bytes[kind];
  }
  int64_t cache_bytes() const;  // Of all groups.
  // How many tokens the running sequences share: in the layers without a window, if there are any.
  int64_t shared_tokens() const;
  int64_t total_bytes() const { return needs.weight_bytes + scratch_bytes() + cache_bytes(); }
};

// What is to be fitted where. Planning takes no memory and talks to no rank.
struct PlanQuestion {
  const ModelSource& source;
  const Backend& backend;
  const RunOptions& options;
  LayoutSizes sizes;
  int64_t budget = 0;  // Bytes for each rank.
  // Of the device that is planned for. `backend` may be another kind, which then only gives sizes.
  Capabilities capabilities = backend.info().capabilities;
};

// In tokens, given memory enough.
int64_t longest_sequence(const ModelInfo& model, const RunOptions& options);

// A rank's share of a device's free memory, within the limits of its own process.
int64_t free_for_one_rank(const Backend& backend, int64_t sharers);

// The part of a device's free memory that a plan may take.
int64_t usable_bytes(int64_t free_bytes, const Capabilities& device);

// One rank's plan, with the largest batch that fits all ranks, up to the options' or the device's default.
std::optional<MemoryPlan> fit_memory(const PlanQuestion& question, int tensor_rank, int stage);

// False too where the model cannot be split that way, or the back end lacks the format.
bool fits_memory(const PlanQuestion& question);

// For when nothing fits: what the least plan takes, and which rank counts and formats would fit.
std::string explain_misfit(const PlanQuestion& question);

// Collective. Reports each rank's plan, a line at a time, or throws with explain_misfit().
MemoryPlan agree_on_memory(World& world, RankLayout& layout, const ModelSource& source,
                           const Backend& backend, const RunOptions& options,
                           const std::function<void(const std::string&)>& report);

}  // namespace lockstep
