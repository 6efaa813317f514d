#include "engine/speculation/speculator.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr int32_t kMostGuesses = 16;  // For one sequence in a step.
constexpr float kLeastChance = 0.05F;
// Costs and chances are estimates, so guesses must promise this much more speed.
constexpr double kLeastGain = 1.05;
// A step in which guesses with this chance would not pay is not worth the search.
constexpr double kHopedChance = 0.9;
// After a search that led to nothing, a large batch rests so long that the host searches for only about this
// many sequences a step.
constexpr int64_t kIdleSearches = 32;

struct Offer {
  Sequence* sequence = nullptr;
  Guess guess;
  int32_t index = 0;      // Among its sequence's.
  float first_wrong = 0;  // The chance that it is wrong, and all before it right.
};

// Weighs guesses for one step. A right one is worth what its token would cost in a later step, of only the
// sequences that decode now.
class Scales {
 public:
  Scales(const StepCosts& costs, std::span<Sequence* const> decoding, int64_t rows)
      : costs_(costs), sequences_(static_cast<double>(decoding.size())), rows_(rows) {
    for (const Sequence* sequence : decoding) mean_context_ += sequence->length();
    mean_context_ /= std::ssize(decoding);
    plain_time_ = costs.of_rows(std::ssize(decoding)) + sequences_ * costs.of_run(mean_context_);
  }

  bool could_pay(int64_t most) const {
    const double each = costs_.of_guess(mean_context_, 1, 1, 0);
    for (int64_t count = most; count > 0; count /= 2) {
      const auto guesses = static_cast<double>(count);
      if (gain(count, kHopedChance * guesses, each * guesses) > kLeastGain) return true;
    }
    return false;
  }

  // Below this a guess is not worth its row. With experts further rows get cheaper, so both ends are tried.
  float least_chance() const {
    const double row_time = std::min(time_of_rows(1), time_of_rows(kMostGuesses) / kMostGuesses);
    return std::max(kLeastChance, static_cast<float>(row_time * sequences_ / plain_time_));
  }

  // How many of the first offers give the most speed.
  size_t best_count(std::span<const Offer> offers) const {
    size_t best = 0;
    double best_gain = kLeastGain;
    double right = 0;
    double time = 0;
    for (size_t count = 1; count <= offers.size(); ++count) {
      const auto& [sequence, guess, index, first_wrong] = offers[count - 1];
      const int32_t run = sequence->length() - sequence->computed_before_step;
      right += guess.chance;
      time += costs_.of_guess(sequence->length(), run, index, first_wrong);
      if (const double found = gain(static_cast<int64_t>(count), right, time); found > best_gain) {
        best_gain = found;
        best = count;
      }
    }
    return best;
  }

 private:
  double time_of_rows(int64_t more) const { return costs_.of_rows(rows_ + more) - costs_.of_rows(rows_); }

  // The factor on tokens a second from `count` guesses, which take `time` beside their rows.
  double gain(int64_t count, double expected_right, double time) const {
    const double extra_time = costs_.interruption + time_of_rows(count) + time;
    return (1 + expected_right / sequences_) / (1 + extra_time / plain_time_);
  }

  const StepCosts& costs_;
  double sequences_;
  int64_t rows_;
  int64_t mean_context_ = 0;
  double plain_time_ = 0;
};

// Chances fall along a sequence's guesses, so those stay in order.
std::vector<Offer> likeliest_first(std::span<Sequence* const> decoding, const GuessLimits& limits,
                                   const Speculator::Ask& ask) {
  std::vector<Offer> offers;
  for (Sequence* sequence : decoding) {
    float before = 1;
    int32_t index = 0;
    for (const Guess& guess : ask(*sequence, limits)) {
      offers.push_back({sequence, guess, index++, before - guess.chance});
      before = guess.chance;
    }
  }
  std::ranges::stable_sort(offers, std::greater(), [](const Offer& offer) { return offer.guess.chance; });
  return offers;
}

}  // namespace

int64_t Speculator::add_guesses(Scheduler& scheduler, ForwardOrder& order, const Ask& ask) {
  if (steps_to_rest_ > 0) {
    --steps_to_rest_;
    return 0;
  }
  const std::span decoding = scheduler.decoding();
  const int64_t most = std::min(scheduler.spare_rows(), kMostGuesses * std::ssize(decoding));
  if (most == 0) return 0;
  std::optional<Scales> scales;
  if (costs_ && !scales.emplace(*costs_, decoding, std::ssize(order.batch.tokens)).could_pay(most)) return 0;

  std::vector<Offer> offers =
      likeliest_first(decoding, {kMostGuesses, scales ? scales->least_chance() : kLeastChance}, ask);
  offers.resize(std::min(std::ssize(offers), most));
  if (scales) offers.resize(scales->best_count(offers));
  for (const Offer& offer : offers) offer.sequence->guesses.push_back(offer.guess.token);
  const int64_t added = offers.empty() ? 0 : scheduler.add_guesses(order);
  if (scales && added == 0) steps_to_rest_ = std::ssize(decoding) / kIdleSearches;
  return added;
}

}  // namespace lockstep
