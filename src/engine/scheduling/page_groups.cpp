#include <algorithm>
#include <ranges>
#include <span>
#include <utility>

#include "core/units.h"
#include "engine/scheduling/cache_groups.h"

namespace lockstep {
namespace {

// What the two groups of pages have in common. Sequences share pages by reference. Prefix i ends in page i. A
// page is only ever appended to, so one that is published part full stays right while its only holder writes
// on; with several holders, whoever writes first takes a copy.
class SharedPages : public CacheGroup {
 public:
  using CacheGroup::CacheGroup;

  // A page must be left for each running sequence, or the next steps would preempt this one again.
  bool can_admit(const Sequence& sequence, int32_t reused, int32_t running) const override {
    const int32_t computed = reused_length(sequence, reused);
    int64_t needed = pages_to_admit(sequence, computed) + running;
    for (int32_t i = first_needed(computed); i < reused; ++i) {
      // A page that another sequence holds is free of cost, unless it is part full and must be copied.
      const Prefix& prefix = sequence.prefixes[i];
      if (pool_.holders(*pool_.find(prefix.key)) > 0 && prefix.length % kPageTokens == 0) --needed;
    }
    return needed <= pool_.available();
  }

  void admit(Sequence& sequence, int32_t reused) override {
    Holding& holding = held(sequence) = {.dropped = first_needed(sequence.computed), .next_prefix = reused};
    for (int32_t i = holding.dropped; i < reused; ++i)
      pool_.retain(holding.blocks.emplace_back(*pool_.find(sequence.prefixes[i].key)));
    make_room(sequence);
  }

  int64_t page_entries(const Sequence& sequence) const override {
    return ceil_div(sequence.length(), kPageTokens) - held(sequence).dropped;
  }

  void publish_prefixes(Sequence& sequence) override {
    Holding& holding = held(sequence);
    holding.next_prefix = std::max(holding.next_prefix, holding.dropped);
    for (int32_t& i = holding.next_prefix; i < std::ssize(sequence.prefixes); ++i) {
      const Prefix& prefix = sequence.prefixes[i];
      if (prefix.length > sequence.computed || !is_shared(sequence, i)) return;
      pool_.publish(holding.blocks[i - holding.dropped], prefix.key);
    }
  }

  void fork(const Sequence& parent, Sequence& child) override {
    held(child) = held(parent);
    for (const int32_t page : held(child).blocks) pool_.retain(page);
  }

 protected:
  // The first page that the tokens from `position` on read.
  virtual int32_t first_needed(int32_t position) const = 0;
  // How many pages must be free for a sequence that starts with `computed` tokens from the cache.
  virtual int64_t pages_to_admit(const Sequence& sequence, int32_t computed) const = 0;

  int64_t end_page(const Sequence& sequence) const {
    return held(sequence).dropped + std::ssize(held(sequence).blocks);
  }

  // Gives the sequence pages of its own for the tokens that it has yet to compute before `end`, if there are
  // enough.
  bool own_pages_until(Sequence& sequence, int32_t end) {
    std::vector<int32_t>& pages = held(sequence).blocks;
    const int32_t next = sequence.computed / kPageTokens - held(sequence).dropped;  // It writes this first.
    const bool must_copy = sequence.computed % kPageTokens != 0 && pool_.holders(pages[next]) > 1;
    if (ceil_div(end, kPageTokens) - end_page(sequence) + (must_copy ? 1 : 0) > pool_.available())
      return false;
    if (must_copy) pool_.release(std::exchange(pages[next], copy_of(pages[next])));
    while (end_page(sequence) < ceil_div(end, kPageTokens)) pages.push_back(pool_.take());
    return true;
  }

  // Returns where the sequence's first page would be in the list, had it dropped none.
  int32_t list_pages(const Sequence& sequence, const Run& run, Batch& batch) const {
    const Holding& holding = held(sequence);
    const auto first = static_cast<int32_t>(std::ssize(batch.pages) - holding.dropped);
    const int64_t count = ceil_div(run.position + run.length, kPageTokens) - holding.dropped;
    batch.pages.insert(batch.pages.end(), holding.blocks.begin(), holding.blocks.begin() + count);
    return first;
  }

 private:
  // Among the hundreds of prefixes of a long prompt, some take one another's place in the counts. One missing
  // page would make all later ones useless, so the next few vouch for it.
  bool is_shared(const Sequence& sequence, int32_t prefix) const {
    return std::ranges::any_of(std::span(sequence.prefixes).subspan(prefix) | std::views::take(4),
                               [&](const Prefix& later) { return setting_.counts.of(later.key) >= 2; });
  }
};

// A sequence has pages for all its tokens, from the moment that it is admitted.
class PageGroup final : public SharedPages {
 public:
  explicit PageGroup(const Setting& setting) : SharedPages(setting) {}

  int32_t reusable(const Sequence& sequence, int32_t most) const override {
    int32_t count = 0;
    while (count < most && pool_.find(sequence.prefixes[count].key)) ++count;
    return count;
  }

  bool make_room(Sequence& sequence) override { return own_pages_until(sequence, sequence.length()); }
  int32_t run_limit(const Sequence& sequence) const override { return sequence.length(); }
  void locate(Sequence& sequence, Run& run, Batch& batch) override {
    run.first_page = list_pages(sequence, run, batch);
  }

 private:
  int32_t first_needed(int32_t /*position*/) const override { return 0; }
  int64_t pages_to_admit(const Sequence& sequence, int32_t /*computed*/) const override {
    return ceil_div(sequence.length(), kPageTokens);
  }
};

// A sequence takes pages for one run at a time, and drops them as its window leaves them behind. A run is cut
// short where the free pages end, so one window's worth is enough for a sequence of any length.
class WindowGroup final : public SharedPages {
 public:
  explicit WindowGroup(const Setting& setting) : SharedPages(setting) {}

  // Only the pages that the next token sees must be there.
  int32_t reusable(const Sequence& sequence, int32_t most) const override {
    for (int32_t i = most - 1; i >= first_needed(reused_length(sequence, most)); --i) {
      if (!pool_.find(sequence.prefixes[i].key)) most = i;
    }
    return most;
  }

  bool make_room(Sequence& sequence) override { return own_pages_until(sequence, sequence.computed + 1); }

  int32_t run_limit(const Sequence& sequence) const override {
    return static_cast<int32_t>(
        std::min<int64_t>(sequence.length(), (end_page(sequence) + pool_.available()) * kPageTokens));
  }

  void locate(Sequence& sequence, Run& run, Batch& batch) override {
    own_pages_until(sequence, run.position + run.length);
    run.first_window_page = list_pages(sequence, run, batch);
  }

  void drop_unneeded(Sequence& sequence) override {
    Holding& holding = held(sequence);
    const int32_t first = first_needed(sequence.computed);
    const auto kept = holding.blocks.begin() + (first - std::exchange(holding.dropped, first));
    std::for_each(holding.blocks.begin(), kept, [&](int32_t page) { pool_.release(page); });
    holding.blocks.erase(holding.blocks.begin(), kept);
  }

 private:
  int32_t first_needed(int32_t position) const override {
    return static_cast<int32_t>(first_visible(position, setting_.window) / kPageTokens);
  }
  int64_t pages_to_admit(const Sequence& sequence, int32_t computed) const override {
    return std::min(ceil_div(sequence.length(), kPageTokens) - first_needed(computed),
                    window_pages(setting_.window));
  }
};

}  // namespace

std::unique_ptr<CacheGroup> make_page_group(const CacheGroup::Setting& setting) {
  return std::make_unique<PageGroup>(setting);
}

std::unique_ptr<CacheGroup> make_window_group(const CacheGroup::Setting& setting) {
  return std::make_unique<WindowGroup>(setting);
}

}  // namespace lockstep
