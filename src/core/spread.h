#pragma once

#include <functional>

#include "core/units.h"

namespace lockstep {

// For arithmetic while loading, when no back end's threads are at work. Calls `work` on parts of [0, count)
// that together cover it, on as many of this process's cores as `total_cost` (in nanoseconds, roughly)
// repays.
void spread_over_cores(int64_t count, int64_t total_cost, const std::function<void(Range part)>& work);

}  // namespace lockstep
