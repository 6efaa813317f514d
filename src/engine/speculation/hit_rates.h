#pragma once

#include <array>

#include "engine/speculation/suffix_index.h"

namespace lockstep {

// Where a guess was found.
enum class GuessSource {
  Copy,            // Just after the place in its own text that the sample last copied from.
  OwnText,         // Anywhere in its prompt and output.
  EarlierOutputs,  // Of the job.
};
inline constexpr std::array kGuessSources = {GuessSource::Copy, GuessSource::OwnText,
                                             GuessSource::EarlierOutputs};

// Learns, over a job, how often each kind of guess is right. It learns from the tokens that samples choose,
// whether or not the guesses were run.
class HitRates {
 public:
  struct Kind {
    GuessSource source;
    const Continuation& found;
    float recent_hits;  // The share of the sample's latest tokens that could have been guessed.
  };

  float chance(const Kind& kind) const;
  void note(const Kind& kind, bool hit);

 private:
  struct Tally {
    float tries = 0;
    float hits = 0;
  };
  static constexpr size_t kLengthClasses = 7;
  static constexpr size_t kSupports = 3;
  static constexpr size_t kRecentClasses = 3;

  static size_t index_of(const Kind& kind);

  std::array<Tally, kGuessSources.size() * kLengthClasses * kSupports * kRecentClasses> tallies_;
};

}  // namespace lockstep
