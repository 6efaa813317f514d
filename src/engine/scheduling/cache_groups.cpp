#include "engine/scheduling/cache_groups.h"

#include <ranges>

namespace lockstep {

uint32_t PrefixCounts::of(const PrefixKey& key) const {
  const Entry& entry = entries_[key.low % entries_.size()];
  return entry.tag == static_cast<uint32_t>(key.high) ? entry.count : 0;
}

void PrefixCounts::add(const PrefixKey& key) {
  entries_[key.low % entries_.size()] = {static_cast<uint32_t>(key.high), of(key) + 1};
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
