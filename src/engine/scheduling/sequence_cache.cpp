#include "engine/scheduling/sequence_cache.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace lockstep {
namespace {

constexpr size_t kCountedPrefixes = 1 << 18;

// The key of a prefix, from that of the one before and the tokens between them.
PrefixKey extend(const PrefixKey& before, const int32_t* tokens, int32_t count) {
  std::array<std::byte, sizeof(PrefixKey) + kPageTokens * sizeof(int32_t)> bytes;
  std::memcpy(bytes.data(), &before, sizeof(before));
  std::memcpy(bytes.data() + sizeof(before), tokens, count * sizeof(int32_t));
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), sizeof(before) + count * sizeof(int32_t));
  return {hash.low64, hash.high64};
}

std::unique_ptr<CacheGroup> make_group(const CacheGroup::Setting& setting) {
  if (setting.kind == CacheKind::Pages) return make_page_group(setting);
  return setting.kind == CacheKind::Window ? make_window_group(setting) : make_slot_group(setting);
}

}  // namespace

SequenceCache::SequenceCache(const CacheOptions& options)
    : prefix_reuse_(options.prefix_reuse), counts_(prefix_reuse_ ? kCountedPrefixes : 0) {
  for (const CacheKind kind : kCacheKinds) {
    if (options.groups[kind].blocks > 0)
      groups_.push_back(make_group({kind, options.groups[kind], options.window, counts_, copies_}));
  }
}

void SequenceCache::add_prompt(Sequence& sequence) {
  if (!prefix_reuse_) return;
  std::vector<int32_t> tokens;
  sequence.tokens.copy_to(tokens, 0, sequence.length());
  // A sequence that gives logits from its start can skip nothing, but others may still reuse its prefixes.
  const int32_t end = sequence.next_output > 0 ? sequence.next_output : sequence.length() - 1;
  PrefixKey key{.low = sequence.is_long ? 1U : 0U};  // The same tokens then have other keys and values.
  for (int32_t start = 0; start < end; start += kPageTokens) {
    const int32_t count = std::min(kPageTokens, end - start);
    key = extend(key, &tokens[start], count);
    sequence.prefixes.push_back({start + count, key});
    counts_.add(key);
  }
}

// A group that lowers the count may land on a prefix that another lacks, so all are asked until none does.
int32_t SequenceCache::reusable(const Sequence& sequence) const {
  int32_t count = skippable_prefixes(sequence);
  for (int32_t before = -1; count != before;) {
    before = count;
    for (const auto& group : groups_) count = group->reusable(sequence, count);
  }
  return count;
}

bool SequenceCache::can_admit(const Sequence& sequence, int32_t reused) const {
  return std::ranges::all_of(groups_, [&](const auto& group) { return group->can_admit(sequence, reused); });
}

void SequenceCache::admit(Sequence& sequence, int32_t reused) {
  sequence.computed = sequence.computed_before_step = reused_length(sequence, reused);
  for (const auto& group : groups_) group->admit(sequence, reused);
}

PerCache<Claim> SequenceCache::claims_of_waiting(const Sequence& sequence, int32_t reused) const {
  PerCache<Claim> claims;
  for (const auto& group : groups_) claims[group->kind()] = group->claim_of_waiting(sequence, reused);
  return claims;
}

PerCache<Claim> SequenceCache::claims_of_running(std::span<Sequence* const> beams) const {
  PerCache<Claim> claims;
  for (const auto& group : groups_) claims[group->kind()] = group->claim_of_running(beams);
  return claims;
}

bool SequenceCache::make_room(Sequence& sequence) {
  return std::ranges::all_of(groups_, [&](const auto& group) { return group->make_room(sequence); });
}

int32_t SequenceCache::run_limit(const Sequence& sequence) const {
  int32_t limit = sequence.length();
  for (const auto& group : groups_) limit = std::min(limit, group->run_limit(sequence));
  return limit;
}

int64_t SequenceCache::page_entries(const Sequence& sequence) const {
  int64_t entries = 0;
  for (const auto& group : groups_) entries += group->page_entries(sequence);
  return entries;
}

void SequenceCache::locate(Sequence& sequence, Run& run, Batch& batch) {
  for (const auto& group : groups_) group->locate(sequence, run, batch);
}

void SequenceCache::publish_prefixes(Sequence& sequence) {
  for (const auto& group : groups_) group->publish_prefixes(sequence);
}

void SequenceCache::drop_unneeded(Sequence& sequence) {
  for (const auto& group : groups_) group->drop_unneeded(sequence);
}

void SequenceCache::fork(const Sequence& parent, Sequence& child) {
  for (const auto& group : groups_) group->fork(parent, child);
  child.computed = parent.computed;
}

void SequenceCache::release(Sequence& sequence) {
  for (const auto& group : groups_) group->release(sequence);
  sequence.computed = sequence.computed_before_step = 0;
}

int64_t SequenceCache::room_for_guesses(const Sequence& sequence, const PerCache<int64_t>& reserved) const {
  int64_t room = INT32_MAX;
  for (const auto& group : groups_) {
    const int64_t spare = group->blocks_available() - reserved[group->kind()];
    room = std::min(room, spare < 0 ? 0 : group->room_for_guesses(sequence, spare));
  }
  return room;
}

void SequenceCache::prepare_guesses(Sequence& sequence) {
  for (const auto& group : groups_) group->prepare_guesses(sequence);
}

void SequenceCache::settle(Sequence& sequence, int32_t accepted) {
  int32_t kept = sequence.computed + accepted;
  for (const auto& group : groups_) kept = std::min(kept, group->settle(sequence, accepted));
  sequence.computed = kept;
}

int32_t SequenceCache::blocks_in_use() const {
  int32_t blocks = 0;
  for (const auto& group : groups_) blocks += group->blocks_in_use();
  return blocks;
}

PerCache<int32_t> SequenceCache::blocks_available() const {
  PerCache<int32_t> blocks;
  for (const auto& group : groups_) blocks[group->kind()] = group->blocks_available();
  return blocks;
}

int32_t skippable_prefixes(const Sequence& sequence) {
  return std::ranges::upper_bound(sequence.prefixes, sequence.next_output, {}, &Prefix::length) -
         sequence.prefixes.begin();
}

}  // namespace lockstep
