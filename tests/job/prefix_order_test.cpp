#include "job/prefix_order.h"

#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

namespace lockstep {
namespace {

using testing::ElementsAre;
using Numbers = std::vector<int>;

constexpr int64_t kFar = 1 << 20;

// A prompt of runs of equal tokens, each given as {token, length}.
Tokens prompt_of(std::initializer_list<std::pair<int, int>> runs) {
  Tokens tokens;
  for (const auto& [token, length] : runs) tokens.insert(tokens.end(), length, token);
  return tokens;
}

// Lines are numbered as they are added.
struct Rig {
  explicit Rig(int replicas = 1, int64_t reach = kFar) : order(replicas, reach), taken(replicas) {}

  void add(Tokens prompt, Decoding decoding = {.max_tokens = 1}) {
    order.add(footprint_of({{prompt, std::move(decoding)}}), std::to_string(prompts.size()));
    prompts.push_back(std::move(prompt));
  }

  Numbers take(int replica) {
    Numbers numbers;
    for (const std::string& line : order.take(replica)) numbers.push_back(std::stoi(line));
    taken[replica].insert(taken[replica].end(), numbers.begin(), numbers.end());
    return numbers;
  }

  // The replicas take turns. Returns the first one's lines.
  Numbers drain() {
    for (size_t turn = 0; turn < prompts.size() * taken.size(); ++turn) take(turn % taken.size());
    EXPECT_EQ(order.lines(), 0);
    return taken[0];
  }

  // The tokens that replicas would compute if each cached only the whole pages of its last prompt.
  int64_t work_of(const std::vector<Numbers>& replicas) const {
    int64_t work = 0;
    for (const Numbers& numbers : replicas) {
      Tokens last;
      for (const int number : numbers) {
        const Tokens& prompt = prompts[number];
        work += std::ssize(prompt) - (std::ranges::mismatch(last, prompt).in1 - last.begin()) / 16 * 16;
        last = prompt;
      }
    }
    return work;
  }

  // No order has less than the sorted one.
  int64_t least_work() const {
    Numbers sorted = in_input_order();
    std::ranges::sort(sorted, {}, [&](int number) -> const Tokens& { return prompts[number]; });
    return work_of({sorted});
  }

  Numbers in_input_order() const {
    Numbers numbers(prompts.size());
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  }

  PrefixOrder order;
  std::vector<Tokens> prompts;
  std::vector<Numbers> taken;
};

TEST(PrefixOrder, KeepsTheInputsOrderWhereNoOtherSavesAnything) {
  for (const int header : {0, 100}) {
    Rig rig;
    for (int i = 0; i < 50; ++i) rig.add(prompt_of({{0, header}, {1 + i * 7 % 50, 40}}));
    EXPECT_EQ(rig.drain(), rig.in_input_order());
  }
}

TEST(PrefixOrder, GoesDocumentByDocumentBeneathAHeader) {
  Rig rig;
  for (const int question : {7, 8}) {
    for (const int document : {3, 1, 2}) rig.add(prompt_of({{0, 320}, {document, 32}, {question, 4}}));
  }
  EXPECT_THAT(rig.drain(), ElementsAre(0, 3, 1, 4, 2, 5));
}

TEST(PrefixOrder, GivesAGroupsFirstLineTogetherWithItsSecond) {
  Rig rig;
  for (const int question : {7, 8, 9}) {
    for (const int document : {1, 2}) rig.add(prompt_of({{document, 32}, {question, 4}}));
  }
  EXPECT_THAT(rig.take(0), ElementsAre(0, 2));
  EXPECT_THAT(rig.take(0), ElementsAre(4));
  EXPECT_THAT(rig.take(0), ElementsAre(1, 3));
}

TEST(PrefixOrder, GroupsEqualPromptsThatDifferFromOthersOnlyInTheirLastPage) {
  Rig rig;
  for (const int question : {1, 2, 1, 2}) rig.add(prompt_of({{0, 32}, {question, 12}}));
  EXPECT_THAT(rig.drain(), ElementsAre(0, 2, 1, 3));
}

TEST(PrefixOrder, DoesNotReorderLongAnswersForOnePage) {
  Rig rig;
  for (int i = 0; i < 6; ++i) rig.add(prompt_of({{i % 2, 16}, {2 + i, 20}}), {.max_tokens = 1000});
  EXPECT_EQ(rig.drain(), rig.in_input_order());
}

TEST(PrefixOrder, DoesNotReorderPromptsThatAreScoredFromTheirStart) {
  Rig rig;
  for (int i = 0; i < 6; ++i) rig.add(prompt_of({{i % 2, 64}, {2 + i, 4}}), {.prompt_logprobs = 0});
  EXPECT_EQ(rig.drain(), rig.in_input_order());
}

TEST(PrefixOrder, LeavesAHugeGroupForAnOlderLineOnceItsPrefixHasPaidOff) {
  Rig rig;
  for (int i = 0; i < 1000; ++i) rig.add(prompt_of({{i == 1 ? 1 : 0, 32}, {2 + i, 32}}));
  const Numbers numbers = rig.drain();
  const auto turn = std::ranges::find(numbers, 1) - numbers.begin();
  EXPECT_GT(turn, 32);
  EXPECT_LT(turn, 100);
}

TEST(PrefixOrder, SharesAHugeGroupAmongReplicasButNotASmallOne) {
  for (const auto& [questions, second_share] : {std::pair(400, 200), std::pair(5, 0)}) {
    Rig rig(2);
    for (int i = 0; i < questions; ++i) rig.add(prompt_of({{0, 320}, {1 + i, 8}}));
    rig.drain();
    EXPECT_EQ(std::ssize(rig.taken[1]), second_share);
  }
}

TEST(PrefixOrder, AHeaderDoesNotKeepTheDocumentsOnOneReplica) {
  Rig rig(4);
  for (int question = 0; question < 5; ++question) {
    for (int document = 1; document <= 100; ++document)
      rig.add(prompt_of({{0, 64}, {document, 96}, {200 + question, 4}}));
  }
  rig.drain();
  for (const Numbers& numbers : rig.taken) EXPECT_EQ(std::ssize(numbers), 125);
  EXPECT_EQ(rig.work_of(rig.taken), 4 * 64 + 100 * 96 + 500 * 4);
}

int between(std::mt19937& random, int low, int high) { return low + random() % (high - low + 1); }

// Up to four levels of parts, each one of a few, whose lengths suit no page.
Tokens nested_prompt(std::mt19937& random) {
  Tokens prompt;
  for (int levels = between(random, 1, 4); levels > 0; --levels) {
    const int part = between(random, 0, 3);
    prompt.insert(prompt.end(), 1 + 23 * part, part);
  }
  return prompt;
}

TEST(PrefixOrder, AnyFullWindowCostsLittleMoreThanTheBestOrder) {
  EXPECT_TRUE(rc::check([] {
    std::mt19937 random(*rc::gen::resize(100, rc::gen::arbitrary<uint32_t>()));
    Rig rig;
    for (int i = between(random, 1, 120); i > 0; --i) {
      Tokens prompt = nested_prompt(random);
      prompt.push_back(100 + i);
      rig.add(prompt);
    }
    rig.drain();
    RC_ASSERT(rig.work_of(rig.taken) * 10 <= rig.least_work() * 11);
  }));
}

TEST(PrefixOrder, GivesEachLineOnceAndStarvesNone) {
  EXPECT_TRUE(rc::check([] {
    std::mt19937 random(*rc::gen::resize(100, rc::gen::arbitrary<uint32_t>()));
    const int replicas = between(random, 1, 3);
    const int reach = between(random, 1, 40);
    const int window = between(random, 1, 40);
    Rig rig(replicas, reach);
    std::set<int> waiting;
    for (int unread = 150; unread > 0 || !waiting.empty();) {
      for (; unread > 0 && std::ssize(waiting) < window && between(random, 0, 7) > 0; --unread) {
        waiting.insert(std::ssize(rig.prompts));
        rig.add(nested_prompt(random), {.max_tokens = between(random, 0, 40)});
      }
      if (waiting.empty()) continue;
      const int oldest = *waiting.begin();
      int earliest = INT32_MAX;
      for (int replica = 0; replica < replicas; ++replica) {
        const Numbers numbers = rig.take(replica);
        for (const int number : numbers) RC_ASSERT(waiting.erase(number) == 1U);
        if (!numbers.empty()) earliest = std::min(earliest, numbers[0]);
      }
      RC_ASSERT(earliest < oldest + reach);
      RC_ASSERT(rig.order.lines() == std::ssize(waiting));
    }
    RC_ASSERT(rig.order.bytes() == 0);
  }));
}

}  // namespace
}  // namespace lockstep
