// The gated delta rule and the gate, against their references. steps_test.cpp has their equal bits and
// replay.
#include <algorithm>

#include "ops/delta_references.h"
#include "ops/suite.h"

namespace lockstep::test {
namespace {

// A prompt in two runs and then decoded tokens, so that each kernel continues from the other's state.
std::string delta_faults(const Target& target, const DeltaScanSpec& spec) {
  return faults(target, delta_scan_problem(target, {70, 1, 6}, spec));
}

LOCKSTEP_OP_SUITE(DeltaScan, all_targets());

TEST_P(DeltaScan, HandlesEachSize) {
  for (const DeltaScanSpec& spec : {DeltaScanSpec{1, 1, 128, 128},
                                    {2, 6, 16, 24},
                                    {3, 3, 40, 8},
                                    {1, 2, 72, 80},
                                    {2, 4, 5, 3},
                                    {1, 1, 1, 1},
                                    {1, 2, 87, 33},
                                    {1, 1, kMaxStateSize, 9},
                                    {1, 1, 8, kMaxStateSize}}) {
    const Problem problem = delta_scan_problem(target, {23, 1, 6}, spec);
    for (const Layout layout : {Layout::Aligned, Layout::Unaligned}) {
      EXPECT_EQ(faults(target, problem, {.layout = layout}), "") << spec.key_dim << " x " << spec.value_dim;
    }
  }
}

TEST_P(DeltaScan, HandlesLengthsAroundChunkEdges) {
  const Lengths lengths = {17, 65, 18, 67, 263, 2};
  const Schedule schedule = {{15, 64, 17, 65, 3, 1}, {2, 1, 1, 2, 16, 0}, {0, 0, 0, 0, 244, 1}};
  EXPECT_EQ(faults(target, delta_scan_problem(target, lengths, {1, 1, 32, 16}), {schedule}), "");
}

// A GPU gives a block fewer columns when there are few heads and runs.
TEST_P(DeltaScan, HandlesAnyNumberOfPrompts) {
  for (const int prompts : {1, 2, 22, 37, 64}) {
    const Lengths lengths(prompts, 2);
    EXPECT_EQ(faults(target, delta_scan_problem(target, lengths, {1, 1, 8, 72}), {all_at_once(lengths)}), "")
        << prompts;
  }
}

TEST_P(DeltaScan, DecodesManySequencesAtOnce) {
  const Lengths lengths(37, 3);
  const Arrangement decoding{.schedule = in_chunks(lengths, {1}), .replayable = true};
  EXPECT_EQ(faults(target, delta_scan_problem(target, lengths, {1, 2, 16, 12}), decoding), "");
}

// Each token then undoes nearly all that the one before wrote, which is the worst case for a chunk's system.
TEST_P(DeltaScan, StaysAccurateWhereKeysRepeat) {
  for (const DeltaKeys keys : {DeltaKeys::NearlyEqual, DeltaKeys::Repeated}) {
    for (const double mean_beta : {-4, 0, 12}) {
      EXPECT_EQ(delta_faults(target, {1, 1, 64, 16, keys, DeltaDecay::None, mean_beta}), "")
          << "keys " << static_cast<int>(keys) << ", beta " << mean_beta;
    }
  }
}

TEST_P(DeltaScan, HandlesEachKindOfDecay) {
  for (const DeltaDecay decay : {DeltaDecay::None, DeltaDecay::Strong, DeltaDecay::Sudden}) {
    EXPECT_EQ(delta_faults(target, {1, 2, 32, 16, DeltaKeys::Random, decay}), "") << static_cast<int>(decay);
  }
}

TEST_P(DeltaScan, TakesTheWholeRangeOfFp16) {
  for (const DeltaKeys keys : {DeltaKeys::AnyLength, DeltaKeys::NearlyEqual}) {
    for (const double largest_value : {1e-3, 1.0, 6e4}) {
      EXPECT_EQ(delta_faults(target, {1, 1, 64, 16, keys, DeltaDecay::Slow, 2, largest_value}), "")
          << "keys " << static_cast<int>(keys) << ", values to " << largest_value;
    }
  }
}

TEST_P(DeltaScan, GivesTheSameBitsHoweverASequenceIsCut) {
  const Lengths lengths = {21, 3};
  for (const DeltaScanSpec& spec : {DeltaScanSpec{1, 2, 128, 16}, {1, 1, 21, 35}}) {
    const Problem problem = delta_scan_problem(target, lengths, spec);
    const auto run = [&](const Schedule& schedule) {
      Rig rig(target, {.deterministic = target.gpu()});
      return solve(rig, problem, {schedule});
    };
    const Outcome whole = run(all_at_once(lengths));
    for (const int size : {1, 2, 17})
      EXPECT_EQ(difference(run(in_chunks(lengths, {size})), whole), "") << size;
  }
}

LOCKSTEP_OP_SUITE(DeltaVariant, gpu_targets());

TEST_P(DeltaVariant, ServesPromptsUnlessLeftOut) {
  constexpr const char* kVariant = "the tensor-core delta scan";
  const Problem problem = delta_scan_problem(target, {20, 1}, {1, 1, 16, 16});
  const auto launches_chunks = [&](bool left_out) {
    Rig rig(target);
    rig->variants().watch();
    if (left_out) rig->variants().leave_out(kVariant);
    EXPECT_EQ(solve(rig, problem).faults, "");
    return std::ranges::count(rig->variants().kernels(), "the chunked delta scan") > 0;
  };
  EXPECT_FALSE(launches_chunks(true));
  // A real GPU's architecture is not known here.
  if (target.simulated_sm == 0) return;
  EXPECT_EQ(launches_chunks(false), target.simulated_sm >= 80 && target.dtype != DType::F32);
}

LOCKSTEP_OP_SUITE(Gate, all_targets());

TEST_P(Gate, MultipliesBySigmoidOrSilu) {
  for (const int64_t width : {1, 87, 4200}) {
    for (const bool by_silu : {false, true}) {
      const Problem problem = gate_problem(target, {4, 1}, width, by_silu);
      for (const Layout layout : {Layout::Aligned, Layout::Unaligned})
        EXPECT_EQ(faults(target, problem, {.layout = layout}), "") << width << (by_silu ? " by silu" : "");
    }
  }
}

LOCKSTEP_OP_SUITE(LargeDeltaOffsets, one_target_per_device());

TEST_P(LargeDeltaOffsets, ReachSlotsAndRows) {
  const Lengths lengths = {20, 5, 3};
  const Problem problem = delta_scan_problem(target, lengths, {1, 2, 16, 16});
  EXPECT_EQ(faults(target, problem, {.far_cache = true}), "");
  EXPECT_EQ(faults(target, problem, {.layout = Layout::Far}), "");
  EXPECT_EQ(faults(target, gate_problem(target, lengths, 20, true), {.layout = Layout::Far}), "");
}

}  // namespace
}  // namespace lockstep::test
