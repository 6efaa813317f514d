#include "engine/runtime/cache_sizes.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr int64_t kMostIdleTokens = 8192;
// Of recurrent state, for sequences that run guesses. Guessing seldom pays in a larger batch.
constexpr int64_t kMostStateCopies = 16;
// Of the spare memory, for a group that takes it from pages which the longest sequence lacks.
constexpr double kLesserShare = 1.0 / 8;

// How many blocks a cache group could use.
struct Demand {
  int64_t least = 0;
  int64_t longest = 0;  // For the longest sequence to run at full speed.
  int64_t most = 0;
  int64_t idle = 0;  // How many of `most` would only keep prefixes for reuse.
};

Demand demand_of(const PlanQuestion& q, const StepLimits& limits, CacheKind kind) {
  if (!q.source.info().caches[kind]) return {};
  const int64_t reuse = q.options.prefix_reuse ? 1 : 0;
  const int64_t batch = limits.runs;
  if (kind == CacheKind::Slots) {
    const int64_t idle = std::max<int64_t>(4, batch / 2);
    return {batch + reuse, batch + reuse, batch + reuse * idle, idle};
  }
  const int64_t whole = ceil_div(limits.positions, kPageTokens);
  const int64_t kept =
      kind == CacheKind::Window ? std::min(whole, window_pages(q.source.info().window)) : whole;
  // A window's pages must also hold the tokens of the step, until it has run.
  const int64_t passing = std::min(whole - kept, ceil_div(limits.rows, kPageTokens));
  // The scheduler expects a beam to need a page more than its length does.
  const int64_t active = batch * (kept + 1) + passing;
  // A shared prefix is of no use without all the pages of its last window.
  const int64_t idle =
      std::min(active, std::max(kMostIdleTokens / kPageTokens, kind == CacheKind::Window ? 2 * kept : 0));
  return {std::min(kept, ceil_div(kShortestUsefulCache, kPageTokens)), kept + passing,
          std::min<int64_t>(active + reuse * idle, INT32_MAX), idle};
}

class Spender {
 public:
  Spender(const PlanQuestion& q, std::vector<MemoryPlan>& plans) : budget_(q.budget), plans_(plans) {}

  int64_t blocks(CacheKind kind) const { return plans_[0].scheduler.cache.groups[kind].blocks; }

  // How many more blocks each of the groups could have, all as many, for `share` of the spare memory.
  int64_t affordable(std::initializer_list<CacheKind> kinds, double share = 1) const {
    int64_t count = INT32_MAX;
    for (const MemoryPlan& plan : plans_) {
      int64_t bytes = 0;
      for (const CacheKind kind : kinds) bytes += plan.needs.block_bytes[kind];
      const auto spare = static_cast<int64_t>(share * static_cast<double>(budget_ - plan.total_bytes()));
      if (bytes > 0) count = std::min(count, spare / bytes);
    }
    return count;
  }

  void grow(CacheKind kind, int64_t target, double share = 1) {
    add(kind, std::min(target - blocks(kind), affordable({kind}, share)));
  }

  // Adds as many pages as window pages, until there are `target` of the latter.
  void grow_both(int64_t target, int64_t most_pages) {
    const int64_t count =
        std::min(target - blocks(CacheKind::Window), affordable({CacheKind::Window, CacheKind::Pages}));
    add(CacheKind::Window, count);
    add(CacheKind::Pages, std::min(count, most_pages - blocks(CacheKind::Pages)));
  }

 private:
  void add(CacheKind kind, int64_t count) {
    for (MemoryPlan& plan : plans_)
      plan.scheduler.cache.groups[kind].blocks += static_cast<int32_t>(std::max<int64_t>(count, 0));
  }

  int64_t budget_;
  std::vector<MemoryPlan>& plans_;
};

}  // namespace

void give_least_cache(const PlanQuestion& q, std::vector<MemoryPlan>& plans) {
  for (MemoryPlan& plan : plans) {
    for (const CacheKind kind : kCacheKinds) {
      plan.scheduler.cache.groups[kind].blocks =
          static_cast<int32_t>(demand_of(q, plan.scheduler.limits, kind).least);
    }
  }
}

void enlarge_cache(const PlanQuestion& q, std::vector<MemoryPlan>& plans) {
  PerCache<Demand> demands;
  for (const CacheKind kind : kCacheKinds) demands[kind] = demand_of(q, plans[0].scheduler.limits, kind);
  const Demand& pages = demands[CacheKind::Pages];
  const Demand& window = demands[CacheKind::Window];
  Spender spender(q, plans);
  // More state slots only keep prefixes, while more pages let more sequences run.
  spender.grow(CacheKind::Slots, demands[CacheKind::Slots].most,
               q.source.info().has_attention() ? kLesserShare : 1);

  // First comes the longest sequence. If it cannot fit anyway, shorter ones get a share, to run side by side.
  spender.grow_both(window.longest, pages.most);
  if (spender.affordable({CacheKind::Pages}) < pages.longest - spender.blocks(CacheKind::Pages))
    spender.grow(CacheKind::Window, window.most, kLesserShare);
  spender.grow(CacheKind::Pages, pages.longest);
  // Then come many short ones, which need as many pages of one group as of the other.
  spender.grow(CacheKind::Window, std::min(window.most, spender.blocks(CacheKind::Pages)));
  spender.grow_both(window.most, pages.most);
  spender.grow(CacheKind::Pages, pages.most);
  // Guesses come last, so that they change no limit on a request.
  if (const int64_t slots = demands[CacheKind::Slots].most;
      slots > 0 && q.options.speculation != Speculation::Off)
    spender.grow(CacheKind::Slots, slots + std::min(plans[0].scheduler.limits.runs, kMostStateCopies));

  // A GPU's cache is all allocated at the start, so idle blocks cost nothing. The host's is committed as it
  // is touched, so there they are limited.
  for (MemoryPlan& plan : plans) {
    for (const CacheKind kind : kCacheKinds) {
      GroupSize& size = plan.scheduler.cache.groups[kind];
      size.idle_blocks = q.capabilities.own_memory ? size.blocks : static_cast<int32_t>(demands[kind].idle);
    }
  }
}

int64_t longest_cached(const MemoryPlan& plan) {
  const CacheOptions& cache = plan.scheduler.cache;
  int64_t length = plan.scheduler.limits.positions;
  if (const int64_t pages = cache.groups[CacheKind::Pages].blocks; pages > 0)
    length = std::min(length, pages * kPageTokens);
  if (const int64_t pages = cache.groups[CacheKind::Window].blocks;
      pages > 0 && pages < window_pages(cache.window))
    length = std::min(length, pages * kPageTokens);
  return length;
}

}  // namespace lockstep
