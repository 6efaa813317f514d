#include "engine/sequence_cache.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>

#include "core/units.h"

namespace lockstep {
namespace {

constexpr size_t kSightings = 1 << 18;

PrefixKey extend(const PrefixKey& before, const int32_t* tokens, int32_t count) {
  std::array<std::byte, sizeof(PrefixKey) + kPageTokens * sizeof(int32_t)> bytes;
  std::memcpy(bytes.data(), &before, sizeof(before));
  std::memcpy(bytes.data() + sizeof(before), tokens, count * sizeof(int32_t));
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), sizeof(before) + count * sizeof(int32_t));
  return {hash.low64, hash.high64};
}

void start_at_boundary(Sequence& sequence, int32_t reused) {
  sequence.computed = sequence.settled = reused > 0 ? sequence.boundaries[reused - 1].length : 0;
  sequence.offered = reused;
}

// Boundary i ends in page i. A page is only ever appended to, so one that is published part full stays
// right while its only holder writes on; with several holders, whoever writes first takes a copy.
class PageCache final : public SequenceCache {
 public:
  explicit PageCache(const CacheOptions& options) : SequenceCache(options) {}

  int32_t reusable(const Sequence& sequence) const override {
    const int32_t usable = usable_boundaries(sequence);
    int32_t count = 0;
    while (count < usable && pool_.find(sequence.boundaries[count].key)) ++count;
    return count;
  }

  bool admit(Sequence& sequence, int32_t reused, int32_t spare) override {
    for (int32_t i = 0; i < reused; ++i) {
      pool_.retain(sequence.blocks.emplace_back(*pool_.find(sequence.boundaries[i].key)));
    }
    start_at_boundary(sequence, reused);
    if (pages_lacking(sequence) + spare <= pool_.available()) return make_room(sequence);
    release(sequence);
    return false;
  }

  bool make_room(Sequence& sequence) override {
    if (pages_lacking(sequence) > pool_.available()) return false;
    if (must_copy(sequence)) {
      int32_t& page = sequence.blocks[sequence.computed / kPageTokens];
      copies_.push_back({page, pool_.take()});
      pool_.release(page);
      page = copies_.back().to;
    }
    while (std::ssize(sequence.blocks) * kPageTokens < sequence.length())
      sequence.blocks.push_back(pool_.take());
    return true;
  }

  int32_t run_limit(const Sequence& sequence) const override { return sequence.length(); }

  void offer(Sequence& sequence) override {
    for (int32_t& i = sequence.offered; i < std::ssize(sequence.boundaries); ++i) {
      const Boundary& boundary = sequence.boundaries[i];
      if (boundary.length > sequence.computed || times_seen(boundary.key) < 2) return;
      pool_.publish(sequence.blocks[i], boundary.key);
    }
  }

  void fork(const Sequence& parent, Sequence& child) override {
    child.blocks = parent.blocks;
    for (const int32_t page : child.blocks) pool_.retain(page);
  }

 private:
  bool must_copy(const Sequence& sequence) const {
    return sequence.computed % kPageTokens != 0 &&
           pool_.is_shared(sequence.blocks[sequence.computed / kPageTokens]);
  }

  int64_t pages_lacking(const Sequence& sequence) const {
    return ceil_div(sequence.length(), kPageTokens) - std::ssize(sequence.blocks) +
           (must_copy(sequence) ? 1 : 0);
  }
};

// State exists only at a run's end, so a run is cut where prompts part ways, and the state there is copied.
class SlotCache final : public SequenceCache {
 public:
  explicit SlotCache(const CacheOptions& options) : SequenceCache(options) {}

  int32_t reusable(const Sequence& sequence) const override {
    int32_t count = usable_boundaries(sequence);
    while (count > 0 && !pool_.find(sequence.boundaries[count - 1].key)) --count;
    return count;
  }

  bool admit(Sequence& sequence, int32_t reused, int32_t /*spare*/) override {
    start_at_boundary(sequence, reused);
    if (reused == 0) {
      sequence.blocks = {pool_.take()};
      return true;
    }
    const int32_t snapshot = *pool_.find(sequence.boundaries[reused - 1].key);
    pool_.retain(snapshot);
    sequence.blocks = {copy_of(snapshot)};
    pool_.release(snapshot);
    return true;
  }

  bool make_room(Sequence& /*sequence*/) override { return true; }

  int32_t run_limit(const Sequence& sequence) const override {
    for (int32_t i = sequence.offered; i < std::ssize(sequence.boundaries); ++i) {
      if (deserves_snapshot(sequence, i)) return sequence.boundaries[i].length;
    }
    return sequence.length();
  }

  void offer(Sequence& sequence) override {
    for (int32_t& i = sequence.offered; i < std::ssize(sequence.boundaries); ++i) {
      const Boundary& boundary = sequence.boundaries[i];
      if (boundary.length > sequence.computed) return;
      if (boundary.length < sequence.computed || !deserves_snapshot(sequence, i)) continue;
      const int32_t snapshot = copy_of(sequence.blocks[0]);
      pool_.publish(snapshot, boundary.key);
      pool_.release(snapshot);
    }
  }

  void fork(const Sequence& parent, Sequence& child) override { child.blocks = {copy_of(parent.blocks[0])}; }

 private:
  int32_t copy_of(int32_t slot) { return copies_.emplace_back(BlockCopy{slot, pool_.take()}).to; }

  // Some other prompt shares this boundary, but not the next.
  bool deserves_snapshot(const Sequence& sequence, int32_t i) const {
    const std::vector<Boundary>& boundaries = sequence.boundaries;
    const uint32_t onward = i + 1 < std::ssize(boundaries) ? times_seen(boundaries[i + 1].key) : 1;
    return times_seen(boundaries[i].key) > std::max(onward, 1U) && !pool_.find(boundaries[i].key);
  }
};

}  // namespace

std::unique_ptr<SequenceCache> SequenceCache::make(const CacheOptions& options) {
  if (options.kind == CacheKind::Pages) return std::make_unique<PageCache>(options);
  return std::make_unique<SlotCache>(options);
}

SequenceCache::SequenceCache(const CacheOptions& options)
    : pool_(options.blocks, options.idle_blocks), sightings_(options.prefix_reuse ? kSightings : 0) {}

void SequenceCache::introduce(Sequence& sequence) {
  if (sightings_.empty()) return;
  Tokens tokens;
  sequence.tokens.copy_to(tokens, 0, sequence.length());
  PrefixKey key;
  for (int32_t start = 0; start < sequence.length() - 1; start += kPageTokens) {
    const int32_t count = std::min(kPageTokens, sequence.length() - 1 - start);
    key = extend(key, &tokens[start], count);
    sequence.boundaries.push_back({start + count, key});
    sightings_[key.low % kSightings] = {static_cast<uint32_t>(key.high), times_seen(key) + 1};
  }
}

uint32_t SequenceCache::times_seen(const PrefixKey& key) const {
  const Sighting& sighting = sightings_[key.low % kSightings];
  return sighting.tag == static_cast<uint32_t>(key.high) ? sighting.count : 0;
}

void SequenceCache::release(Sequence& sequence) {
  // Last first, so that a prefix's tail is evicted before its head, without which it is useless.
  for (const int32_t block : std::views::reverse(sequence.blocks)) pool_.release(block);
  sequence.blocks.clear();
  start_at_boundary(sequence, 0);
}

int32_t usable_boundaries(const Sequence& sequence) {
  return std::ranges::upper_bound(sequence.boundaries, sequence.next_output, {}, &Boundary::length) -
         sequence.boundaries.begin();
}

}  // namespace lockstep
