#include "engine/speculation/hit_rates.h"

#include <algorithm>

namespace lockstep {
namespace {

// The longest match in each class but the last, and the odds that are assumed for it at first.
constexpr std::array kLongestOfClass = {1, 2, 3, 5, 9, 17};
constexpr std::array kOddsByLength = {0.2F, 0.45F, 0.8F, 1.3F, 2.0F, 3.0F, 5.0F};
// Factors on those odds.
constexpr std::array kOddsBySource = {2.0F, 1.0F, 1.0F};
constexpr std::array kOddsBySupport = {0.4F, 1.0F, 2.0F};
constexpr std::array kOddsByRecentHits = {0.6F, 1.2F, 2.0F};

constexpr float kAssumedTries = 6;  // What those assumptions count for.
constexpr float kMemory = 256;      // Tries. Older ones fade, since a job's requests may change in kind.

size_t length_class(const HitRates::Kind& kind) {
  return std::ranges::lower_bound(kLongestOfClass, kind.found.matched) - kLongestOfClass.begin();
}

size_t recent_class(const HitRates::Kind& kind) {
  return kind.recent_hits < 0.4F ? 0 : kind.recent_hits < 0.75F ? 1 : 2;
}

}  // namespace

size_t HitRates::index_of(const Kind& kind) {
  const size_t match = static_cast<size_t>(kind.source) * kLengthClasses + length_class(kind);
  return (match * kSupports + static_cast<size_t>(kind.found.support)) * kRecentClasses + recent_class(kind);
}

float HitRates::chance(const Kind& kind) const {
  const float odds = kOddsByLength[length_class(kind)] * kOddsBySource[static_cast<size_t>(kind.source)] *
                     kOddsBySupport[static_cast<size_t>(kind.found.support)] *
                     kOddsByRecentHits[recent_class(kind)];
  const Tally& tally = tallies_[index_of(kind)];
  return (tally.hits + kAssumedTries * odds / (1 + odds)) / (tally.tries + kAssumedTries);
}

void HitRates::note(const Kind& kind, bool hit) {
  Tally& tally = tallies_[index_of(kind)];
  constexpr float kKept = 1 - 1 / kMemory;
  tally = {tally.tries * kKept + 1, tally.hits * kKept + (hit ? 1.0F : 0.0F)};
}

}  // namespace lockstep
