#pragma once

#include <memory>

#include "engine/decoding/hypothesis.h"

// Where guessed tokens come from. They may be any tokens of the vocabulary: a wrong one costs time, and never
// changes a result.
namespace lockstep {

struct Guess {
  int32_t token = 0;
  float chance = 0;  // That it is right, and all before it too.
};

struct GuessLimits {
  int32_t most = 0;
  float least_chance = 0;
};

// Follows one sample as it grows.
class SampleGuesser {
 public:
  virtual ~SampleGuesser() = default;

  // The tokens that may come next, in order.
  virtual std::vector<Guess> guess(const Hypothesis& hypothesis, const GuessLimits& limits) = 0;
};

// Serves a whole job, and outlives the guessers that it makes.
class Guesser {
 public:
  virtual ~Guesser() = default;

  // For sample `index`, the first time that guesses are wanted of it.
  virtual std::unique_ptr<SampleGuesser> follow(const Request& request, int32_t index) = 0;
  // For every sample that ends, followed or not.
  virtual void note_output(const Hypothesis& finished) = 0;
};

}  // namespace lockstep
