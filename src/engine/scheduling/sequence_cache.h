#pragma once

#include "engine/scheduling/cache_groups.h"

namespace lockstep {

struct CacheOptions {
  PerCache<GroupSize> groups;
  bool prefix_reuse = true;
  int32_t window = 0;  // For CacheKind::Window.
};

// Where sequences keep what they have computed. A running sequence holds blocks in every group of its model,
// and a waiting one in none. A prefix is published (made findable by its hash) only if two prompts share it,
// so unrelated prompts leave nothing cached.
class SequenceCache {
 public:
  explicit SequenceCache(const CacheOptions& options);
  SequenceCache(const SequenceCache&) = delete;

  // Lists a new sequence's prefixes, and counts them, which shows the ones that prompts share.
  void add_prompt(Sequence& sequence);
  // How many of a waiting sequence's prefixes it could skip now: all groups must have the last of them.
  int32_t reusable(const Sequence& sequence) const;
  // Whether there is room now for the rest of its tokens.
  bool can_admit(const Sequence& sequence, int32_t reused) const;
  // Gives it those prefixes, and that room.
  void admit(Sequence& sequence, int32_t reused);
  // What it would answer for once admitted; and what a running sample, or a search's running beams, do.
  PerCache<Claim> claims_of_waiting(const Sequence& sequence, int32_t reused) const;
  PerCache<Claim> claims_of_running(std::span<Sequence* const> beams) const;
  // Gives a running sequence the blocks of its own that it needs to go on, if there are enough.
  bool make_room(Sequence& sequence);
  // The position at which its next run must end at the latest.
  int32_t run_limit(const Sequence& sequence) const;
  // The most that locate() adds to Batch::pages for it.
  int64_t page_entries(const Sequence& sequence) const;
  // Takes any blocks that its run still lacks, and writes into the run and the batch where they all are.
  void locate(Sequence& sequence, Run& run, Batch& batch);
  // Lets other sequences reuse the prefixes that it has computed.
  void publish_prefixes(Sequence& sequence);
  // Lets go of the blocks that no later token of it will read. Publish them first.
  void drop_unneeded(Sequence& sequence);
  void fork(const Sequence& parent, Sequence& child);
  void release(Sequence& sequence);

  // How many guesses could follow its planned run, if `reserved` of the available blocks are to stay so.
  int64_t room_for_guesses(const Sequence& sequence, const PerCache<int64_t>& reserved) const;
  // Takes the blocks to run Sequence::guesses, and to take them back.
  void prepare_guesses(Sequence& sequence);
  // Keeps the first `accepted` guesses as computed tokens, as far as all groups can.
  void settle(Sequence& sequence, int32_t accepted);

  int32_t blocks_in_use() const;
  PerCache<int32_t> blocks_available() const;
  // The copies that the next step must begin with.
  std::vector<BlockCopy>& copies() { return copies_; }

 private:
  bool prefix_reuse_;
  PrefixCounts counts_;
  std::vector<BlockCopy> copies_;
  std::vector<std::unique_ptr<CacheGroup>> groups_;
};

// How many of its prefixes it could skip and still give all the logits that are wanted of it.
int32_t skippable_prefixes(const Sequence& sequence);

}  // namespace lockstep
