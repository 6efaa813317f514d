#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

namespace lockstep {

// A 128-bit hash of a run of tokens from a sequence's start.
struct PrefixKey {
  uint64_t low = 0;
  uint64_t high = 0;

  bool operator==(const PrefixKey&) const = default;
  struct Hash {
    size_t operator()(const PrefixKey& key) const { return key.low; }
  };
};

// Hands out the blocks of one cache group by number, and counts the sequences that hold each. A block that
// was published under a prefix's key keeps its contents when its last holder lets go. It is then idle: find()
// still gives it, until take() needs it for something else, oldest first.
class BlockPool {
 public:
  BlockPool(int32_t capacity, int32_t idle_limit);

  int32_t in_use() const { return in_use_; }
  int32_t available() const { return capacity_ - in_use_; }
  int32_t holders(int32_t block) const { return blocks_[block].holders; }

  int32_t take();  // Needs available() > 0.
  // As take(), for a block that comes back after a step. Idle blocks grow no older by it.
  int32_t borrow();
  void retain(int32_t block);
  void release(int32_t block);

  // Does nothing if the key or the block is already published.
  void publish(int32_t block, const PrefixKey& key);
  std::optional<int32_t> find(const PrefixKey& key) const;

 private:
  struct Block {
    int32_t holders = 0;
    int64_t idle_since = 0;  // What takes_ was then: time is counted in calls of take().
    std::optional<PrefixKey> key;
    std::list<int32_t>::iterator idle_place;
  };
  void evict_oldest();

  int32_t capacity_;
  int32_t idle_limit_;
  int32_t in_use_ = 0;
  int64_t takes_ = 0;
  std::vector<Block> blocks_;  // Those ever used. Reusing them first keeps untouched memory uncommitted.
  std::vector<int32_t> free_;
  std::list<int32_t> idle_;
  std::unordered_map<PrefixKey, int32_t, PrefixKey::Hash> published_;
};

}  // namespace lockstep
