#include "measure/tuning.h"

#include <gtest/gtest.h>

namespace lockstep {
namespace {

// Each pair is one round's times of the default and of its rival.
GemmWinner winner_of(const std::vector<std::pair<double, double>>& rounds) {
  size_t next = 0;
  return confirmed_winner([&] {
    const auto [usual, rival] = rounds.at(next++);
    return std::vector<GemmTiming>{{"default", usual}, {"rival", rival}};
  });
}

TEST(Tuning, AGainThatDoesNotRepeatIsNotStored) {
  for (const GemmWinner& winner :
       {winner_of({{14, 1}, {1, 1}}), winner_of({{14, 1}, {14, 1}, {1, 1}}), winner_of({{1, 0.5}, {1, 2}})}) {
    EXPECT_EQ(winner.timing.choice, "default");
    EXPECT_EQ(winner.timing.seconds, 1);
    EXPECT_EQ(winner.default_seconds, 1);
  }
}

TEST(Tuning, AGainThatRepeatsIsStoredAtItsLeast) {
  const GemmWinner winner = winner_of({{14, 1}, {3, 1}, {4, 2}});
  EXPECT_EQ(winner.timing.choice, "rival");
  EXPECT_EQ(winner.timing.seconds, 2);
  EXPECT_EQ(winner.default_seconds, 3);
}

TEST(Tuning, AGainOfOnePercentIsNotWorthTimingAgain) {
  EXPECT_EQ(winner_of({{100, 99}}).timing.choice, "default");
}

}  // namespace
}  // namespace lockstep
