#include "engine/speculation/speculator.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr int32_t kMostGuesses = 16;  // For one sequence in a step.
constexpr float kLeastChance = 0.05F;
// Costs and chances are estimates, so guesses must promise this much more speed.
constexpr double kLeastGain = 1.05;
// A step in which a guess would need a greater chance is not worth the search.
constexpr float kMostHopedFor = 0.85F;

}  // namespace

bool Speculator::choose(std::span<Sequence* const> decoding, int64_t rows, const Ask& ask) {
  if (decoding.empty()) return false;
  if (costs_) {
    // A guess is worth what its token would cost in a later step, of only these sequences.
    const int64_t count = std::ssize(decoding);
    double plain_time = costs_->of_rows(count);
    for (const Sequence* sequence : decoding) plain_time += costs_->of_run(sequence->length());
    // With experts further rows get cheaper, so the next row alone would say too little.
    const double row_time =
        std::min(costs_->of_rows(rows + 1) - costs_->of_rows(rows),
                 (costs_->of_rows(rows + kMostGuesses) - costs_->of_rows(rows)) / kMostGuesses);
    const auto least_chance =
        static_cast<float>(kLeastGain * row_time * static_cast<double>(count) / plain_time);
    if (least_chance > kMostHopedFor) return false;
    gather(decoding, {kMostGuesses, std::max(least_chance, kLeastChance)}, ask);
    keep_what_pays(*costs_, count, rows, plain_time);
  } else {
    gather(decoding, {kMostGuesses, kLeastChance}, ask);
  }
  for (const Offer& offer : offers_) offer.sequence->guesses.push_back(offer.guess.token);
  return !offers_.empty();
}

void Speculator::gather(std::span<Sequence* const> decoding, const GuessLimits& limits, const Ask& ask) {
  offers_.clear();
  for (Sequence* sequence : decoding) {
    const int32_t run = sequence->length() - sequence->computed_before_step;
    float before = 1;
    int32_t index = 0;
    for (const Guess& guess : ask(*sequence, limits)) {
      const double cost =
          costs_ ? costs_->of_guess(sequence->length(), run, index++, before - guess.chance) : 0;
      offers_.push_back({sequence, guess, cost});
      before = guess.chance;
    }
  }
}

// Keeps as many of the likeliest as give the most tokens in a given time. Chances fall along a sequence's
// guesses, so it keeps the first few of each.
void Speculator::keep_what_pays(const StepCosts& costs, int64_t sequences, int64_t rows, double plain_time) {
  std::ranges::stable_sort(offers_, std::greater(), [](const Offer& offer) { return offer.guess.chance; });
  auto tokens = static_cast<double>(sequences);
  double best_speed = kLeastGain * tokens / plain_time;
  double time_beside_rows = plain_time + costs.interruption - costs.of_rows(rows);
  int64_t kept = 0;
  for (int64_t count = 1; count <= std::ssize(offers_); ++count) {
    tokens += offers_[count - 1].guess.chance;
    time_beside_rows += offers_[count - 1].cost;
    const double speed = tokens / (time_beside_rows + costs.of_rows(rows + count));
    if (speed <= best_speed) continue;
    best_speed = speed;
    kept = count;
  }
  offers_.resize(kept);
}

}  // namespace lockstep
