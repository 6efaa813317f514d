// What beams share, against plain vectors and a scan of the whole history.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "core/shared_vector.h"
#include "engine/decoding/ngram_index.h"

namespace lockstep {
namespace {

TEST(SharedVector, ACopyIsNotChangedByWritesToAnother) {
  std::mt19937 random(1);
  std::vector<std::pair<SharedVector<int32_t>, Tokens>> copies(4, {SharedVector<int32_t>(200), Tokens(200)});
  for (int32_t value = 1; value < 40000; ++value) {
    auto& [shared, plain] = copies[random() % copies.size()];
    const int64_t index = random() % plain.size();
    ASSERT_EQ(shared[index], plain[index]);
    shared.set(index, plain[index] = -value);
    shared.push_back(plain.emplace_back(value));
    if (random() % 50 == 0) copies[random() % copies.size()] = {shared, plain};
  }
  for (const auto& [shared, plain] : copies) {
    ASSERT_GT(plain.size(), 16U * 16 * 16);  // So the tree has grown by several levels.
    Tokens part;
    shared.copy_to(part, 5, shared.size() - 3);
    EXPECT_EQ(part, Tokens(plain.begin() + 5, plain.end() - 3));
  }
}

std::set<int32_t> followers_by_scan(const Tokens& history, int64_t n) {
  std::set<int32_t> followers;
  for (auto gram = history.begin(); history.end() - gram >= n; ++gram) {
    if (std::equal(gram, gram + n - 1, history.end() - (n - 1))) followers.insert(gram[n - 1]);
  }
  return followers;
}

TEST(NgramIndex, FindsWhatAScanFindsInEveryBranch) {
  struct Branch {
    NgramIndex index;
    SharedVector<int32_t> history;
    Tokens plain;
  };
  std::mt19937 random(1);
  for (const int64_t n : {1, 2, 3, 8}) {
    for (const int32_t vocab : {2, 40}) {
      std::vector<Branch> branches(3, {NgramIndex(n, 900)});
      for (int step = 0; step < 300; ++step) {
        Branch& branch = branches[random() % branches.size()];
        if (random() % 4 == 0) branch = Branch(branches[random() % branches.size()]);
        for (int more = random() % 3; more >= 0; --more)
          branch.history.push_back(branch.plain.emplace_back(random() % vocab));
        branch.index.catch_up(branch.history);
        const Tokens found = branch.index.followers(branch.history);
        ASSERT_EQ(std::set(found.begin(), found.end()), followers_by_scan(branch.plain, n)) << n;
      }
    }
  }
}

}  // namespace
}  // namespace lockstep
