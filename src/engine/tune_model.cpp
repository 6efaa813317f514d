#include "engine/tune_model.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "engine/device.h"
#include "parallel/cores.h"

namespace lockstep {

Profile tune_model(World& world, const ModelSource& source, RunOptions options, int ranks,
                   const std::function<std::vector<GemmKey>(const MemoryPlan&)>& keys_of) {
  // With fewer processes than the run will have, time with the threads that each of its ranks will get.
  const int threads = share_cores(world).threads;
  if (options.threads == 0) options.threads = std::clamp(threads * world.size() / ranks, 1, threads);
  const std::unique_ptr<Backend> backend = open_device(world, options, source.info().stored_dtype);
  world.watchdog().set_limit(0);  // The other ranks wait for as long as the timing takes.
  if (world.rank() != 0) return {};

  // Only one matrix at a time has to fit here.
  const PlanQuestion question{source, *backend, options, {.tensor = ranks}, INT64_MAX / 2, backend->is_gpu()};
  std::set<GemmKey> keys;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const GemmKey& key : keys_of(fit_memory(question, rank, 0).value())) keys.insert(key);
  }
  const int64_t free = free_for_one_rank(*backend, 1);
  for (const GemmKey& key : keys) {
    if (const int64_t bytes = backend->packed_bytes(key.weight); bytes > free / 2) {
      fail("a matrix of {} x {} takes {}, which does not fit twice in the {} that are free", key.weight.rows,
           key.weight.cols, format_bytes(bytes), format_bytes(free));
    }
  }
  return tune_gemms(*backend, {keys.begin(), keys.end()});
}

}  // namespace lockstep
