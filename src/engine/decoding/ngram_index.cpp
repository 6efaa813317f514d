#include "engine/decoding/ngram_index.h"

namespace lockstep {
namespace {

constexpr uint64_t kMultiplier = 0x9e3779b97f4a7c15U;

}  // namespace

NgramIndex::NgramIndex(int64_t n, int64_t longest) : lead_(n - 1), latest_(longest) {}

int64_t NgramIndex::bucket() const {
  return static_cast<int64_t>(hash_ * kMultiplier >> 32) % latest_.size();
}

// The hash is a polynomial in kMultiplier, so moving the lead on by a token costs the same for any n.
void NgramIndex::catch_up(const SharedVector<int32_t>& history) {
  for (int64_t position = earlier_.size(); position < history.size(); ++position) {
    if (position < lead_) {
      earlier_.push_back({});
      hash_ = hash_ * kMultiplier + history[position];
      oldest_weight_ *= kMultiplier;
    } else {
      earlier_.push_back(latest_[bucket()]);
      latest_.set(bucket(), {static_cast<int32_t>(position)});
      hash_ = hash_ * kMultiplier + history[position] - oldest_weight_ * history[position - lead_];
    }
  }
}

Tokens NgramIndex::followers(const SharedVector<int32_t>& history) const {
  Tokens tokens;
  for (Link link = latest_[bucket()]; link.position >= 0; link = earlier_[link.position]) {
    int64_t back = 1;
    while (back <= lead_ && history[link.position - back] == history[history.size() - back]) ++back;
    if (back > lead_) tokens.push_back(history[link.position]);
  }
  return tokens;
}

}  // namespace lockstep
