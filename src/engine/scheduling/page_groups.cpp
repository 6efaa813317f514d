#include <algorithm>
#include <cmath>
#include <ranges>
#include <span>
#include <utility>

#include "core/units.h"
#include "engine/scheduling/cache_groups.h"

namespace lockstep {
namespace {

// Beams mostly descend from one recent ancestor, so each is expected to need only this many pages of its own.
constexpr int32_t kPagesOfABeam = 2;

// What the two groups of pages have in common. Sequences share pages by reference. Prefix i ends in page i. A
// page is only ever appended to, so one that is published part full stays right while its only holder writes
// on; with several holders, whoever writes first takes a copy.
class SharedPages : public CacheGroup {
 public:
  using CacheGroup::CacheGroup;

  bool can_admit(const Sequence& sequence, int32_t reused) const override {
    const int32_t computed = reused_length(sequence, reused);
    int64_t needed =
        std::min<int64_t>(ceil_div(sequence.length(), kPageTokens) - first_needed(computed), most_pages());
    for (int32_t i = first_needed(computed); i < reused; ++i) {
      if (is_free_of_cost(sequence.prefixes[i])) --needed;
    }
    return needed <= pool_.available();
  }

  Claim claim_of_waiting(const Sequence& sequence, int32_t reused) const override {
    int32_t borrowed = first_needed(reused_length(sequence, reused));
    while (borrowed < reused && is_free_of_cost(sequence.prefixes[borrowed])) ++borrowed;
    return {.borrowed = borrowed, .most = most_pages(), .beside = kPagesOfABeam * (sequence.batch_slots - 1)};
  }

  // Pages that others hold too are in no claim, so the forecast takes them to stay in use.
  Claim claim_of_running(std::span<Sequence* const> beams) const override {
    const Sequence& first = *beams[0];
    const Holding& trunk = held(first);
    int32_t borrowed = trunk.dropped;
    while (borrowed < first.computed / kPageTokens &&
           pool_.holders(page_at(first, borrowed)) > std::ssize(beams))
      ++borrowed;
    double branches = 0;
    for (const Sequence* beam : beams.subspan(1)) {
      for (int64_t i = end_page(*beam) - 1;
           i >= held(*beam).dropped && page_at(*beam, i) != page_at(first, i); --i)
        branches += 1.0 / pool_.holders(page_at(*beam, i));
    }
    const auto beside = static_cast<int32_t>(std::lround(branches));
    const auto others = static_cast<int32_t>(std::max<int64_t>(first.batch_slots, std::ssize(beams)) - 1);
    return {.held = static_cast<int32_t>(end_page(first)) - borrowed + beside,
            .borrowed = borrowed,
            .most = most_pages(),
            .beside = std::max(beside, kPagesOfABeam * others)};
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

  int64_t room_for_guesses(const Sequence& sequence, int64_t spare_blocks) const override {
    return (end_page(sequence) + spare_blocks) * kPageTokens - sequence.computed;
  }

  void prepare_guesses(Sequence& sequence) override {
    own_pages_until(sequence, sequence.computed + static_cast<int32_t>(sequence.guesses.size()));
  }

  // What wrong guesses wrote into the last page lies past the sequence's end, where nothing reads it.
  int32_t settle(Sequence& sequence, int32_t accepted) override {
    const int32_t kept = sequence.computed + accepted;
    std::vector<int32_t>& pages = held(sequence).blocks;
    for (; end_page(sequence) > ceil_div(kept, kPageTokens); pages.pop_back()) pool_.release(pages.back());
    return kept;
  }

 protected:
  // The first page that the tokens from `position` on read.
  virtual int32_t first_needed(int32_t position) const = 0;
  // The most pages that a sequence of any length needs at once.
  virtual int32_t most_pages() const = 0;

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
  // A page that another sequence holds costs nothing, unless it is part full and must be copied.
  bool is_free_of_cost(const Prefix& prefix) const {
    return pool_.holders(*pool_.find(prefix.key)) > 0 && prefix.length % kPageTokens == 0;
  }

  // Its page for the tokens from index * kPageTokens on, or -1 if it holds none.
  int32_t page_at(const Sequence& sequence, int64_t index) const {
    const Holding& holding = held(sequence);
    return index >= holding.dropped && index < end_page(sequence) ? holding.blocks[index - holding.dropped]
                                                                  : -1;
  }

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
  int32_t most_pages() const override { return INT32_MAX; }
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
  int32_t most_pages() const override { return static_cast<int32_t>(window_pages(setting_.window)); }
};

}  // namespace

std::unique_ptr<CacheGroup> make_page_group(const CacheGroup::Setting& setting) {
  return std::make_unique<PageGroup>(setting);
}

std::unique_ptr<CacheGroup> make_window_group(const CacheGroup::Setting& setting) {
  return std::make_unique<WindowGroup>(setting);
}

}  // namespace lockstep
