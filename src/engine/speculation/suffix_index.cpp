#include "engine/speculation/suffix_index.h"

#include <algorithm>
#include <span>

namespace lockstep {
namespace {

constexpr int32_t kEndOfText = -2;
constexpr int kMostPlaces = 12;
constexpr uint64_t kMultiplier = 0x9e3779b97f4a7c15U;

int32_t weight_of(const Continuation& found) { return found.matched * found.matched; }

}  // namespace

void Suffix::push(int32_t token) {
  std::shift_right(tokens_.begin(), tokens_.end(), 1);
  tokens_[0] = token;
}

size_t SuffixIndex::Chains::bucket(const Suffix& suffix) const {
  uint64_t hash = 0;
  for (int32_t i = 0; i < lead; ++i) hash = (hash + static_cast<uint32_t>(suffix.back(i))) * kMultiplier;
  return hash >> 32 & (latest.size() - 1);
}

SuffixIndex::SuffixIndex(int64_t capacity) : tokens_(capacity) {
  for (const int32_t lead : {4, 2, 1})
    chains_.push_back({lead, std::vector<uint32_t>(capacity / 2), std::vector<uint32_t>(capacity)});
}

void SuffixIndex::append(int32_t token) {
  tokens_[place(size_)] = token;
  for (Chains& chains : chains_) {
    uint32_t& latest = chains.latest[chains.bucket(suffix_)];
    chains.earlier[place(size_)] = latest;
    latest = static_cast<uint32_t>(size_);
  }
  suffix_.push(token);
  ++size_;
}

void SuffixIndex::end_text() { append(kEndOfText); }

int64_t SuffixIndex::oldest() const { return std::max<int64_t>(0, size_ - std::ssize(tokens_)); }

std::optional<Continuation> SuffixIndex::continuation_at(const Suffix& suffix, int64_t position) const {
  Continuation found{tokens_[place(position)], position};
  const int64_t most = std::min<int64_t>(Suffix::kLength, position - oldest());
  while (found.matched < most && tokens_[place(position - 1 - found.matched)] == suffix.back(found.matched))
    ++found.matched;
  return found.matched > 0 && found.token != kEndOfText ? std::optional(found) : std::nullopt;
}

std::optional<Continuation> SuffixIndex::vote(const Suffix& suffix, const Chains& chains) const {
  std::array<Continuation, kMostPlaces> room;
  size_t count = 0;
  uint32_t link = chains.latest[chains.bucket(suffix)];
  int64_t later = size_;
  for (int hop = 0; hop < kMostPlaces; ++hop) {
    const int64_t position = size_ - static_cast<uint32_t>(size_ - link);
    if (position >= later || position < oldest()) break;
    const std::optional<Continuation> found = continuation_at(suffix, position);
    if (found && found->matched >= chains.lead) room[count++] = *found;
    link = chains.earlier[place(position)];
    later = position;
  }
  const std::span places(room.data(), count);

  std::optional<Continuation> best;
  int32_t best_votes = 0;
  int32_t all_votes = 0;
  for (const Continuation& found : places) {
    int32_t votes = 0;
    for (const Continuation& other : places) votes += other.token == found.token ? weight_of(other) : 0;
    all_votes += weight_of(found);
    if (best && std::pair(votes, found.matched) <= std::pair(best_votes, best->matched)) continue;
    best = found;
    best_votes = votes;
  }
  if (!best) return std::nullopt;
  if (5 * best_votes < 4 * all_votes) {
    best->support = Continuation::Support::Disputed;
  } else if (2 * best_votes >= 3 * weight_of(*best)) {
    best->support = Continuation::Support::Unanimous;
  }
  return best;
}

std::optional<Continuation> SuffixIndex::continuation(const Suffix& suffix) const {
  for (const Chains& chains : chains_) {
    if (const std::optional<Continuation> found = vote(suffix, chains)) return found;
  }
  return std::nullopt;
}

std::optional<Continuation> SuffixIndex::continuation_within(const Suffix& suffix, int64_t begin,
                                                             int64_t end) const {
  std::optional<Continuation> best;
  for (int64_t position = std::max(begin, oldest()); position < std::min(end, size_); ++position) {
    const std::optional<Continuation> found = continuation_at(suffix, position);
    if (found && (!best || found->matched > best->matched)) best = found;
  }
  return best;
}

}  // namespace lockstep
