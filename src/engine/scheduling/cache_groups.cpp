#include "engine/scheduling/cache_groups.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/units.h"

namespace lockstep {
namespace {

// Sequences share pages by reference. Prefix i ends in page i. A page is only ever appended to, so one that
// is published part full stays right while its only holder writes on; with several holders, whoever writes
// first takes a copy.
class PageGroup final : public CacheGroup {
 public:
  explicit PageGroup(const Setting& setting) : CacheGroup(setting) {}

  int32_t reusable(const Sequence& sequence, int32_t most) const override {
    int32_t count = 0;
    while (count < most && pool_.find(sequence.prefixes[count].key)) ++count;
    return count;
  }

  // A page must be left for each running sequence, or the next steps would preempt this one again.
  bool can_admit(const Sequence& sequence, int32_t reused, int32_t running) const override {
    int64_t needed = ceil_div(sequence.length(), kPageTokens) + running;
    for (int32_t i = 0; i < reused; ++i) {
      // A page that another sequence holds is free of cost, unless it is part full and must be copied.
      const Prefix& prefix = sequence.prefixes[i];
      if (pool_.holders(*pool_.find(prefix.key)) > 0 && prefix.length % kPageTokens == 0) --needed;
    }
    return needed <= pool_.available();
  }

  void admit(Sequence& sequence, int32_t reused) override {
    for (int32_t i = 0; i < reused; ++i)
      pool_.retain(held(sequence).blocks.emplace_back(*pool_.find(sequence.prefixes[i].key)));
    held(sequence).next_prefix = reused;
    make_room(sequence);
  }

  bool make_room(Sequence& sequence) override {
    std::vector<int32_t>& pages = held(sequence).blocks;
    const int32_t next = sequence.computed / kPageTokens;  // The page that it writes first.
    const bool must_copy = sequence.computed % kPageTokens != 0 && pool_.holders(pages[next]) > 1;
    if (page_entries(sequence) - std::ssize(pages) + (must_copy ? 1 : 0) > pool_.available()) return false;
    if (must_copy) pool_.release(std::exchange(pages[next], copy_of(pages[next])));
    while (std::ssize(pages) < page_entries(sequence)) pages.push_back(pool_.take());
    return true;
  }

  int32_t run_limit(const Sequence& sequence) const override { return sequence.length(); }
  int64_t page_entries(const Sequence& sequence) const override {
    return ceil_div(sequence.length(), kPageTokens);
  }

  void locate(const Sequence& sequence, Run& run, Batch& batch) const override {
    run.first_page = static_cast<int32_t>(batch.pages.size());
    const auto first = held(sequence).blocks.begin();
    batch.pages.insert(batch.pages.end(), first, first + ceil_div(run.position + run.length, kPageTokens));
  }

  void publish_prefixes(Sequence& sequence) override {
    for (int32_t& i = held(sequence).next_prefix; i < std::ssize(sequence.prefixes); ++i) {
      const Prefix& prefix = sequence.prefixes[i];
      if (prefix.length > sequence.computed || setting_.counts.of(prefix.key) < 2) return;
      pool_.publish(held(sequence).blocks[i], prefix.key);
    }
  }

  void fork(const Sequence& parent, Sequence& child) override {
    held(child) = held(parent);
    for (const int32_t page : held(child).blocks) pool_.retain(page);
  }
};

// Sequences share recurrent state by copying it. State exists only at a run's end, so a run is cut where
// prompts part ways, and a snapshot of the state there is published.
class SlotGroup final : public CacheGroup {
 public:
  explicit SlotGroup(const Setting& setting) : CacheGroup(setting) {}

  int32_t reusable(const Sequence& sequence, int32_t most) const override {
    while (most > 0 && !pool_.find(sequence.prefixes[most - 1].key)) --most;
    return most;
  }

  // Every batch slot has a state slot, so a sequence that has the one never lacks the other.
  bool can_admit(const Sequence&, int32_t /*reused*/, int32_t /*running*/) const override { return true; }
  bool make_room(Sequence&) override { return true; }

  void admit(Sequence& sequence, int32_t reused) override {
    if (reused == 0) {
      held(sequence) = {{pool_.take()}};
      return;
    }
    const int32_t snapshot = *pool_.find(sequence.prefixes[reused - 1].key);
    pool_.retain(snapshot);  // Or the pool might evict it to make room for its own copy.
    held(sequence) = {{copy_of(snapshot)}, reused};
    pool_.release(snapshot);
  }

  int32_t run_limit(const Sequence& sequence) const override {
    for (int32_t i = held(sequence).next_prefix; i < std::ssize(sequence.prefixes); ++i) {
      if (deserves_snapshot(sequence, i)) return sequence.prefixes[i].length;
    }
    return sequence.length();
  }

  int64_t page_entries(const Sequence&) const override { return 0; }
  void locate(const Sequence& sequence, Run& run, Batch&) const override {
    run.slot = held(sequence).blocks[0];
  }

  void publish_prefixes(Sequence& sequence) override {
    for (int32_t& i = held(sequence).next_prefix; i < std::ssize(sequence.prefixes); ++i) {
      const Prefix& prefix = sequence.prefixes[i];
      if (prefix.length > sequence.computed) return;
      if (prefix.length < sequence.computed || !deserves_snapshot(sequence, i)) continue;
      const int32_t snapshot = copy_of(held(sequence).blocks[0]);
      pool_.publish(snapshot, prefix.key);
      pool_.release(snapshot);
    }
  }

  void fork(const Sequence& parent, Sequence& child) override {
    held(child) = {{copy_of(held(parent).blocks[0])}, held(parent).next_prefix};
  }

 private:
  // Whether some other prompt has prefix i but not the next, and there is no snapshot for it yet.
  bool deserves_snapshot(const Sequence& sequence, int32_t i) const {
    const std::vector<Prefix>& prefixes = sequence.prefixes;
    const uint32_t onward = i + 1 < std::ssize(prefixes) ? setting_.counts.of(prefixes[i + 1].key) : 1;
    return setting_.counts.of(prefixes[i].key) > std::max(onward, 1U) && !pool_.find(prefixes[i].key);
  }
};

}  // namespace

uint32_t PrefixCounts::of(const PrefixKey& key) const {
  const Entry& entry = entries_[key.low % entries_.size()];
  return entry.tag == static_cast<uint32_t>(key.high) ? entry.count : 0;
}

void PrefixCounts::add(const PrefixKey& key) {
  entries_[key.low % entries_.size()] = {static_cast<uint32_t>(key.high), of(key) + 1};
}

std::unique_ptr<CacheGroup> CacheGroup::make(const Setting& setting) {
  if (setting.kind == CacheKind::Pages) return std::make_unique<PageGroup>(setting);
  return std::make_unique<SlotGroup>(setting);
}

int32_t CacheGroup::copy_of(int32_t block) {
  return setting_.copies.emplace_back(BlockCopy{setting_.kind, block, pool_.take()}).to;
}

void CacheGroup::release(Sequence& sequence) {
  // Last first, so that a prefix's tail is evicted before its head, without which it is useless.
  for (const int32_t block : std::views::reverse(held(sequence).blocks)) pool_.release(block);
  held(sequence) = {};
}

}  // namespace lockstep
