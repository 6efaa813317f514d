#pragma once

#include "engine/runtime/memory_plan.h"

// How a memory plan divides its budget among the cache groups. `plans` has one for each rank of a replica.
// All ranks have the same number of blocks, so the one that can afford the fewest decides.

namespace lockstep {

inline constexpr int64_t kShortestUsefulCache = 64;  // Tokens.

// The least that works, for sequences of that many.
void give_least_cache(const PlanQuestion& question, std::vector<MemoryPlan>& plans);

// Spends what the budget leaves, as far as the groups could use more.
void enlarge_cache(const PlanQuestion& question, std::vector<MemoryPlan>& plans);

// The longest sequence that the plan's cache holds, up to its limit on positions.
int64_t longest_cached(const MemoryPlan& plan);

}  // namespace lockstep
