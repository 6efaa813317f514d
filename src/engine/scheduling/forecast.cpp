#include "engine/scheduling/forecast.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

// The margin above the expected load, in standard deviations.
constexpr double kMargin = 2;
// No output is taken to pass twice the longest yet seen, or else the larger of this many tokens and this part
// of the cache. Otherwise a job whose max_tokens is the whole context would begin with one sequence.
constexpr int32_t kLeastGuess = 1024;
constexpr int32_t kGuessesInCache = 64;
// Outputs often do run to a max_tokens of up to this. One above it is only a safeguard.
constexpr int32_t kLooseLimit = 2048;
// A crowd is counted over the last 32nd of a sequence's steps, which spreads the starts, and over the last
// quarter, where rounding to whole sequences matters less.
constexpr std::array<int64_t, 2> kCrowdParts = {32, 4};
// Sequences that are alike start at this share of the rate that would just fill the cache. At the full rate
// it fills early, and the pause that follows comes back in every wave.
constexpr double kPace = 0.92;
// Spacing them costs half a wave, once. That is not worth it if their mean size is this near their largest.
constexpr double kHardlyGrows = 0.9;

double pages_at(const Claim& claim, int64_t length) {
  return static_cast<double>(std::min<int64_t>(ceil_div(length, kPageTokens) - claim.borrowed, claim.most) +
                             claim.beside);
}

}  // namespace

void Forecast::Load::add(double pages, double chance) {
  mean += chance * pages;
  variance += chance * (1 - chance) * pages * pages;
  most += pages;
}

double Forecast::Load::likely_peak() const {
  return std::min(most, mean + kMargin * std::sqrt(std::max(variance, 0.0)));
}

Forecast::Forecast(const CacheOptions& cache, int64_t step_tokens, const OutputLengths& lengths)
    : lengths_(lengths), step_tokens_(step_tokens), first_guess_(kLeastGuess) {
  for (const CacheKind kind : {CacheKind::Pages, CacheKind::Window}) {
    capacity_[kind] = cache.groups[kind].blocks;
    if (capacity_[kind] > 0) kinds_.push_back(kind);
    first_guess_ = std::max(first_guess_, capacity_[kind] / kGuessesInCache * kPageTokens);
  }
}

void Forecast::clear(std::optional<int32_t> hope) {
  hope_ = hope;
  held_ = {};
  loads_.clear();
  endings_.clear();
}

bool Forecast::is_hopeful(int32_t hope) const {
  return std::max<int64_t>(hope, int64_t{2} * lengths_.longest_seen()) < first_guess_;
}

int32_t Forecast::last_length(const Sequence& sequence) const {
  const Growth& growth = *sequence.growth;
  const int32_t least = hope_ && growth.output.most >= kLooseLimit ? *hope_ : first_guess_;
  const int64_t guess =
      std::max<int64_t>(least, int64_t{2} * std::max(lengths_.longest_seen(), growth.output.fewest));
  return std::max<int32_t>(sequence.length(), growth.prompt + std::min<int64_t>(growth.output.most, guess));
}

// Beside a step for each length, it needs those of its prompt, and one more where a GPU runs ahead.
int64_t Forecast::steps_left(const Entry& entry) const {
  return last_length(entry.sequence) - entry.sequence.length() + ceil_div(entry.uncomputed, step_tokens_) + 2;
}

double Forecast::survival(const Sequence& sequence, int64_t length) const {
  const Growth& growth = *sequence.growth;
  return lengths_.survival(std::max<int32_t>(length - growth.prompt, growth.output.fewest));
}

// Calls visit(span, length, chance) for each span of steps in which the entry may run, while that is true.
// Spans lengthen with their distance. The chance is that of running at a span's start and the length that at
// its end, so no peak within a span is missed.
template <class Visit>
bool Forecast::all_spans(const Entry& entry, Visit visit) const {
  const Sequence& sequence = entry.sequence;
  const int64_t last = last_length(sequence);
  const int64_t steps = steps_left(entry);
  const double scale = 1 / survival(sequence, sequence.length());
  const int64_t ahead = sequence.length() + std::ssize(sequence.guesses);  // Those that are out may be right.
  for (int64_t span = 0, begin = 0; begin < steps; ++span) {
    const int64_t end = begin + std::max<int64_t>(4, begin / 8);
    const double chance = scale * survival(sequence, std::min(sequence.length() + begin, last));
    if (!visit(span, std::min(ahead + end, last), chance)) return false;
    begin = end;
  }
  return true;
}

void Forecast::add(const Entry& entry) {
  if (kinds_.empty()) return;
  Ending& ending = endings_.emplace_back(Ending{steps_left(entry)});
  all_spans(entry, [&](int64_t span, int64_t length, double chance) {
    if (span == std::ssize(loads_)) loads_.emplace_back();
    for (const CacheKind kind : kinds_) {
      const double pages = pages_at(entry.claims[kind], length);
      loads_[span][kind].add(pages, chance);
      ending.pages[kind] = chance * pages;
    }
    return true;
  });
  for (const CacheKind kind : kinds_) held_[kind] += entry.claims[kind].held;
}

bool Forecast::has_room_for(const Entry& entry, const PerCache<int32_t>& available) const {
  return all_spans(entry, [&](int64_t span, int64_t length, double chance) {
    if (span >= std::ssize(loads_)) return true;  // It will have the cache to itself.
    return std::ranges::all_of(kinds_, [&](CacheKind kind) {
      Load load = loads_[span][kind];
      load.add(pages_at(entry.claims[kind], length), chance);
      return load.likely_peak() <= static_cast<double>(available[kind] + held_[kind]);
    });
  });
}

int64_t Forecast::pages_to_come(const Entry& entry, CacheKind kind) const {
  const Claim& claim = entry.claims[kind];
  return std::max<int64_t>(0, std::llround(pages_at(claim, last_length(entry.sequence))) - claim.held);
}

// Sequences that start together and are alike peak together, and leave room for the next wave all at once.
// The cache then holds as many as fit at their longest. Evenly spaced, it holds as many as fit at their mean.
bool Forecast::ends_in_a_crowd(const Entry& entry, int64_t rivals) const {
  const int64_t steps = steps_left(entry);
  const int32_t first = entry.sequence.length();
  const int32_t last = last_length(entry.sequence);
  return std::ranges::any_of(kinds_, [&](CacheKind kind) {
    const Claim& claim = entry.claims[kind];
    const double peak = pages_at(claim, last);
    // Simpson's rule, since a window bends the line.
    const double mean = (pages_at(claim, first) + 4 * pages_at(claim, first + (last - first) / 2) + peak) / 6;
    if (peak * static_cast<double>(rivals) <= capacity_[kind] || mean > kHardlyGrows * peak) return false;
    return std::ranges::any_of(kCrowdParts, [&](int64_t parts) {
      const int64_t near = ceil_div(steps, parts);
      double crowd = 0;
      for (const Ending& ending : endings_) {
        if (ending.steps <= steps && steps - ending.steps < near) crowd += ending.pages[kind];
      }
      const double share = static_cast<double>(near) / static_cast<double>(steps);
      return crowd / peak * mean > kPace * share * capacity_[kind];
    });
  });
}

}  // namespace lockstep
