// Attention with sinks, on each of attention's paths.
#include "ops/sequence_references.h"
#include "ops/suite.h"

namespace lockstep::test {
namespace {

// From less than one key's weight to more than all the keys' together, and different for each head.
std::vector<float> spread_sinks(int64_t heads) {
  const Values drawn = Random(heads).values(1, heads, -1, 6);
  return {drawn.data.begin(), drawn.data.end()};
}

Problem sink_problem(const Target& target, const Lengths& lengths, const AttentionSpec& spec) {
  return attention_problem(target, lengths, spec, spread_sinks(spec.heads));
}

LOCKSTEP_OP_SUITE(Sinks, all_targets());

TEST_P(Sinks, BelongToEachQueryHead) {
  for (const AttentionSpec& spec : {AttentionSpec{8, 1, 64, 64, RotaryPairs::Halves},
                                    {2, 2, 128},
                                    {6, 2, 12, 4},
                                    {11, 1, 8},
                                    {1, 1, 256, 64}}) {
    EXPECT_EQ(faults(target, sink_problem(target, {21, 1, 4}, spec)), "") << spec.heads;
  }
}

TEST_P(Sinks, CountOnceInASequenceThatIsSplit) {
  const Schedule schedule = {{140, 1}, {1, 1}, {1, 0}};
  const Problem problem = attention_problem(target, {142, 2}, {2, 1, 32}, {5, 7});
  EXPECT_EQ(faults(target, problem, {schedule}), "");
}

TEST_P(Sinks, StayInAWindowAndAreNotCapped) {
  for (const int64_t head_dim : {12, 64}) {
    for (const auto& [window, cap] : {std::pair{1, 0.0F}, {40, 0.0F}, {17, 1.5F}}) {
      const AttentionSpec spec{
          .heads = 2, .kv_heads = 1, .head_dim = head_dim, .window = window, .score_cap = cap};
      EXPECT_EQ(faults(target, attention_problem(target, {70, 3}, spec, {0.5F, 3})), "")
          << "window " << window << ", head size " << head_dim;
    }
  }
}

TEST_P(Sinks, MayBeFarFromEveryScore) {
  for (const int64_t head_dim : {12, 64}) {
    EXPECT_EQ(faults(target, attention_problem(target, {40, 3}, {3, 1, head_dim}, {-1000, 14, 1000})), "")
        << head_dim;
  }
}

TEST_P(Sinks, WorkWithEachKvType) {
  for (const KvType kv_type : {KvType::F32, KvType::F16, KvType::BF16, KvType::Fp8}) {
    if (!target.supports(kv_type)) continue;
    const AttentionSpec spec{2, 1, 64, 16, RotaryPairs::Halves, kv_type};
    EXPECT_EQ(faults(target, attention_problem(target, {37, 5}, spec, {2, 5}), {}, {.kv_type = kv_type}), "")
        << static_cast<int>(kv_type);
  }
}

}  // namespace
}  // namespace lockstep::test
