#include "engine/scheduling/block_pool.h"

#include "core/error.h"

namespace lockstep {
namespace {

// An idle block that nobody has wanted during kPatience * idle_limit calls of take() is given up.
// Otherwise prompts that merely happen to begin alike would fill the limit, in a long enough job.
constexpr int64_t kPatience = 16;

}  // namespace

BlockPool::BlockPool(int32_t capacity, int32_t idle_limit) : capacity_(capacity), idle_limit_(idle_limit) {}

int32_t BlockPool::take() {
  ++takes_;
  while (!idle_.empty() && takes_ - blocks_[idle_.front()].idle_since > kPatience * idle_limit_)
    evict_oldest();
  return borrow();
}

int32_t BlockPool::borrow() {
  if (available() == 0) fail("internal error: all {} blocks of the cache are in use", capacity_);
  // The limit is there to leave memory untouched, so it applies only now. Until a block is needed, a prefix
  // of any length stays whole for the sequences that wait for it.
  if (free_.empty() && std::ssize(blocks_) < capacity_ && std::ssize(idle_) <= idle_limit_) {
    free_.push_back(blocks_.size());
    blocks_.emplace_back();
  }
  if (free_.empty()) evict_oldest();
  const int32_t block = free_.back();
  free_.pop_back();
  blocks_[block].holders = 1;
  ++in_use_;
  return block;
}

void BlockPool::retain(int32_t block) {
  if (blocks_[block].holders++ > 0) return;
  idle_.erase(blocks_[block].idle_place);
  ++in_use_;
}

void BlockPool::release(int32_t block) {
  if (--blocks_[block].holders > 0) return;
  --in_use_;
  if (!blocks_[block].key) {
    free_.push_back(block);
    return;
  }
  blocks_[block].idle_since = takes_;
  blocks_[block].idle_place = idle_.insert(idle_.end(), block);
}

void BlockPool::publish(int32_t block, const PrefixKey& key) {
  if (!blocks_[block].key && published_.emplace(key, block).second) blocks_[block].key = key;
}

std::optional<int32_t> BlockPool::find(const PrefixKey& key) const {
  const auto found = published_.find(key);
  return found == published_.end() ? std::nullopt : std::optional(found->second);
}

void BlockPool::evict_oldest() {
  const int32_t block = idle_.front();
  idle_.pop_front();
  published_.erase(*blocks_[block].key);
  blocks_[block].key.reset();
  free_.push_back(block);
}

}  // namespace lockstep
