#pragma once

#include <memory>
#include <span>

#include "engine/scheduling/forward_order.h"
#include "engine/scheduling/sequence.h"

namespace lockstep {

struct GroupSize {
  // Pages: enough for the longest sequence, or for its window. State slots: one for each batch slot, and with
  // prefix reuse at least one more. 0 for a group that the model does not have.
  int32_t blocks = 0;
  int32_t idle_blocks = 0;  // How many that no sequence holds may stay cached while new ones are taken.
};

// The pages that one sample, or the beams of one search, answer for. At a later length they are those of that
// length less `borrowed`, up to `most`, and `beside` more.
struct Claim {
  int32_t held = 0;          // Those that it has now, and would free by ending.
  int32_t borrowed = 0;      // Its first pages, which others hold too or a window has dropped.
  int32_t most = INT32_MAX;  // A window's worth.
  int32_t beside = 0;        // Where its other beams part from the first.
};

// How many prompts have begun with each prefix. It is a fixed table, in which a new prefix may take an old
// one's place. A wrong count costs time, never a result.
class PrefixCounts {
 public:
  explicit PrefixCounts(size_t entries) : entries_(entries) {}

  uint32_t of(const PrefixKey& key) const;
  void add(const PrefixKey& key);

 private:
  struct Entry {
    uint32_t tag = 0;
    uint32_t count = 0;
  };
  std::vector<Entry> entries_;
};

// The blocks of one kind of cache, and how sequences share them. SequenceCache documents each method, and
// calls it on every group. `reused` is how many of Sequence::prefixes come from the cache.
class CacheGroup {
 public:
  struct Setting {
    CacheKind kind;
    GroupSize size;
    int32_t window;
    const PrefixCounts& counts;
    std::vector<BlockCopy>& copies;  // The group adds those that the next step must make.
  };
  virtual ~CacheGroup() = default;

  // The largest `reused`, up to `most`, that this group can serve.
  virtual int32_t reusable(const Sequence& sequence, int32_t most) const = 0;
  virtual bool can_admit(const Sequence& sequence, int32_t reused) const = 0;
  virtual Claim claim_of_waiting(const Sequence& /*sequence*/, int32_t /*reused*/) const { return {}; }
  virtual Claim claim_of_running(std::span<Sequence* const> /*beams*/) const { return {}; }
  virtual void admit(Sequence& sequence, int32_t reused) = 0;
  virtual bool make_room(Sequence& sequence) = 0;
  virtual int32_t run_limit(const Sequence& sequence) const = 0;
  virtual int64_t page_entries(const Sequence& sequence) const = 0;
  virtual void locate(Sequence& sequence, Run& run, Batch& batch) = 0;
  virtual void publish_prefixes(Sequence& sequence) = 0;
  virtual void drop_unneeded(Sequence& /*sequence*/) {}
  virtual void fork(const Sequence& parent, Sequence& child) = 0;
  virtual int64_t room_for_guesses(const Sequence& sequence, int64_t spare_blocks) const = 0;
  virtual void prepare_guesses(Sequence& sequence) = 0;
  // Returns how many tokens it still has of the sequence, after giving up the guesses past `accepted`.
  virtual int32_t settle(Sequence& sequence, int32_t accepted) = 0;
  void release(Sequence& sequence);

  CacheKind kind() const { return setting_.kind; }
  int32_t blocks_in_use() const { return pool_.in_use(); }
  int32_t blocks_available() const { return pool_.available(); }

 protected:
  explicit CacheGroup(const Setting& setting)
      : setting_(setting), pool_(setting.size.blocks, setting.size.idle_blocks) {}

  Holding& held(Sequence& sequence) const { return sequence.held[setting_.kind]; }
  const Holding& held(const Sequence& sequence) const { return sequence.held[setting_.kind]; }
  int32_t copy_of(int32_t block);  // A new block, which the next step fills from this one.

  Setting setting_;
  BlockPool pool_;
};

std::unique_ptr<CacheGroup> make_page_group(const CacheGroup::Setting& setting);
std::unique_ptr<CacheGroup> make_window_group(const CacheGroup::Setting& setting);
std::unique_ptr<CacheGroup> make_slot_group(const CacheGroup::Setting& setting);

}  // namespace lockstep
