#include <algorithm>

#include "engine/scheduling/cache_groups.h"

namespace lockstep {
namespace {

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
  bool can_admit(const Sequence&, int32_t /*reused*/) const override { return true; }
  bool make_room(Sequence&) override { return true; }

  void admit(Sequence& sequence, int32_t reused) override {
    if (reused == 0) {
      held(sequence) = {{pool_.take()}};
      return;
    }
    const int32_t snapshot = *pool_.find(sequence.prefixes[reused - 1].key);
    pool_.retain(snapshot);  // Or the pool might evict it to make room for its own copy.
    held(sequence) = {.blocks = {copy_of(snapshot)}, .next_prefix = reused};
    pool_.release(snapshot);
  }

  int32_t run_limit(const Sequence& sequence) const override {
    for (int32_t i = held(sequence).next_prefix; i < std::ssize(sequence.prefixes); ++i) {
      if (deserves_snapshot(sequence, i)) return sequence.prefixes[i].length;
    }
    return sequence.length();
  }

  int64_t page_entries(const Sequence&) const override { return 0; }
  void locate(Sequence& sequence, Run& run, Batch&) override { run.slot = held(sequence).blocks[0]; }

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
    held(child) = {.blocks = {copy_of(held(parent).blocks[0])}, .next_prefix = held(parent).next_prefix};
  }

  int64_t room_for_guesses(const Sequence&, int64_t spare_blocks) const override {
    return spare_blocks > 0 ? INT32_MAX : 0;
  }

  void prepare_guesses(Sequence& sequence) override {
    std::vector<int32_t>& slots = held(sequence).blocks;
    slots.push_back(pool_.borrow());
    setting_.copies.push_back({kind(), slots[0], slots[1]});
  }

  // State cannot be wound back to the middle of a run. After a wrong guess the copy from before the step
  // takes over, and the tokens that were right run again, at the head of the next run.
  int32_t settle(Sequence& sequence, int32_t accepted) override {
    std::vector<int32_t>& slots = held(sequence).blocks;
    const bool all_right = accepted == std::ssize(sequence.guesses);
    if (!all_right) std::swap(slots[0], slots[1]);
    pool_.release(slots[1]);
    slots.pop_back();
    return all_right ? sequence.computed + accepted : sequence.computed_before_step;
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

std::unique_ptr<CacheGroup> make_slot_group(const CacheGroup::Setting& setting) {
  return std::make_unique<SlotGroup>(setting);
}

}  // namespace lockstep
