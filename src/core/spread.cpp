#include "core/spread.h"

#include <sched.h>

#include <algorithm>
#include <future>
#include <vector>

namespace lockstep {

void spread_over_cores(int64_t count, int64_t total_cost, const std::function<void(Range part)>& work) {
  constexpr int64_t kCostOfAThread = 200'000;
  cpu_set_t allowed;
  const int64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  const int64_t parts = std::max<int64_t>(std::min({cores, count, total_cost / kCostOfAThread}), 1);
  std::vector<std::future<void>> others;
  for (int64_t part = 1; part < parts; ++part)
    others.push_back(std::async(work, split_evenly(count, parts, part)));
  work(split_evenly(count, parts, 0));
  for (std::future<void>& other : others) other.get();
}

}  // namespace lockstep
