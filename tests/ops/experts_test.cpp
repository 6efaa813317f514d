// The two ops of a mixture of experts.
#include <algorithm>
#include <cmath>

#include "ops/expert_references.h"
#include "ops/suite.h"

namespace lockstep::test {
namespace {

Values inputs_for(const Router& router, int64_t rows, const Target& target) {
  return Random(rows).values(rows, router.spec.inputs, -2, 2, target.dtype);
}

std::string route_faults(const Target& target, const Router& router, int64_t rows = 11,
                         Layout layout = Layout::Aligned) {
  const Values in = inputs_for(router, rows, target);
  return mismatch(router.found(target, in, rows, layout), router.expected(in));
}

LOCKSTEP_OP_SUITE(Route, all_targets());

TEST_P(Route, ChoosesAmongAnyNumberOfExperts) {
  for (const auto& [experts, chosen] : {std::pair<int64_t, int64_t>{1, 1},
                                        {3, 3},
                                        {8, 2},
                                        {33, 1},
                                        {128, 8},
                                        {512, 10},
                                        {kMaxExperts, kMaxChosenExperts}}) {
    EXPECT_EQ(route_faults(target, Router({experts, chosen}), 3), "") << chosen << " of " << experts;
  }
}

TEST_P(Route, ReadsRowsOfAnyWidthAndNumber) {
  for (const int64_t inputs : {1, 87, 256, 1100}) {
    const Router router(
        {.experts = inputs < 100 ? 20 : 6, .chosen = 2, .inputs = inputs, .bias = true, .shared = true});
    EXPECT_EQ(route_faults(target, router, 1), "") << inputs;
    EXPECT_EQ(route_faults(target, router, 9, Layout::Unaligned), "") << inputs;
    EXPECT_EQ(route_faults(target, router, 70, inputs == 87 ? Layout::Unaligned : Layout::Aligned), "")
        << inputs;
  }
}

TEST_P(Route, HonoursEachOption) {
  int index = 0;
  for (const RouteSpec& spec : {RouteSpec{.experts = 12, .chosen = 3, .normalizes = true},
                                {.experts = 12, .chosen = 5, .bias = true, .normalizes = true, .scale = 2.5F},
                                {.experts = 12, .chosen = 3, .scale = 0.5F, .shared = true},
                                {.experts = 12, .chosen = 3, .bias = true, .by_sigmoid = true},
                                {.experts = 40,
                                 .chosen = 6,
                                 .by_sigmoid = true,
                                 .choice_bias = true,
                                 .normalizes = true,
                                 .shared = true}}) {
    EXPECT_EQ(route_faults(target, Router(spec)), "") << "case " << index++;
  }
}

TEST_P(Route, ChoosesWithinTheBestGroups) {
  // Experts, chosen ones, groups and chosen groups. The third takes all of its one group.
  for (const auto& [experts, chosen, groups, chosen_groups] :
       {std::tuple{12, 3, 4, 2}, {256, 8, 8, 4}, {12, 3, 4, 1}, {80, 4, 40, 3}, {12, 3, 3, 3}}) {
    for (const bool choice_bias : {false, true}) {
      const Router router({experts, chosen, 40, false, true, choice_bias, groups, chosen_groups, true, 2.5F});
      EXPECT_EQ(route_faults(target, router), "") << experts << " in " << groups << ", bias " << choice_bias;
    }
  }
}

TEST_P(Route, GivesTiesToTheLowerIndex) {
  for (const RouteSpec& spec :
       {RouteSpec{70, 5},
        {.experts = 70, .chosen = 20, .by_sigmoid = true},
        {.experts = 70, .chosen = 3, .by_sigmoid = true, .groups = 14, .chosen_groups = 2}}) {
    Router router(spec);
    for (int64_t e = 5; e < spec.experts; ++e) router.weight.copy_row(e, router.weight, e % 5);
    Values in = inputs_for(router, 6, target);
    in.copy_row(2, Values(1, in.cols), 0);  // All of this row's logits are equal.
    EXPECT_EQ(mismatch(router.found(target, in, 6), router.expected(in)), "") << spec.chosen;
  }
}

TEST_P(Route, RanksLogitsWhoseSoftmaxUnderflows) {
  Router router({.experts = 9, .chosen = 3, .bias = true});
  router.bias(0, 7) = 500;
  EXPECT_EQ(route_faults(target, router), "");
}

TEST_P(Route, GivesARowOfNansExpertsThatExist) {
  for (const RouteSpec& spec : {RouteSpec{40, 6}, {40, 6, 40, true, true, true, 4, 2, true}}) {
    const Router router(spec);
    for (const double odd : {NAN, INFINITY}) {
      Values in = inputs_for(router, 3, target);
      const Expected expected = router.expected(in);
      in.copy_row(1, Values(1, in.cols, odd), 0);
      Values found = router.found(target, in, 3);
      found.copy_row(1, expected.value, 1);
      EXPECT_EQ(mismatch(found, expected), "");
    }
  }
}

// Also on a GPU that is not deterministic, since ranks must agree.
TEST_P(Route, GivesTheSameBitsInAnyBatch) {
  const Router router(
      {.experts = 10, .chosen = 3, .inputs = 1100, .bias = true, .normalizes = true, .shared = true});
  const Values in = inputs_for(router, 41, target);
  const Values together = router.found(target, in, 41);
  EXPECT_EQ(difference(router.found(target, in, 1), together), "");
  EXPECT_EQ(difference(router.found(target, in, 13, Layout::Unaligned), together), "");
}

// With 2 of 4 experts, a GPU takes these rows unsorted, in narrow tiles, in wide ones, and by its tiled
// product.
Lengths each_kernel() { return {3, 10, 20, 60}; }

std::string mix_faults(const Target& target, const MixSpec& spec, const Lengths& rows = each_kernel(),
                       Layout layout = Layout::Aligned) {
  return faults(target, mix_problem(target, rows, spec), {.schedule = one_by_one(rows), .layout = layout});
}

LOCKSTEP_OP_SUITE(MixExperts, all_targets());

TEST_P(MixExperts, TakeAnyNumberOfRows) {
  EXPECT_EQ(mix_faults(target, {4, 2, 32, 24}, {1, 2, 4, 5, 8, 9, 12, 13, 48, 49, 300}), "");
}

TEST_P(MixExperts, MultiplyAwkwardShapes) {
  for (const auto& [width, hidden] : {std::pair{1, 1}, {20, 87}, {139, 5}}) {
    const MixSpec spec{.experts = 4, .chosen = 2, .width = width, .hidden = hidden, .biases = true};
    EXPECT_EQ(mix_faults(target, spec, each_kernel(), width == 20 ? Layout::Unaligned : Layout::Aligned), "")
        << width << " x " << hidden;
  }
  EXPECT_EQ(mix_faults(target, {1, 1, 1160, 8}, {2, 9, 25}), "");
}

TEST_P(MixExperts, ChooseManyOfMany) {
  EXPECT_EQ(mix_faults(target, {70, 10, 16, 8}, {1, 8, 30, 180}), "");
  EXPECT_EQ(mix_faults(target, {kMaxExperts, kMaxChosenExperts, 8, 8}, {1}), "");
}

// The other experts' matrices are full of NaN.
TEST_P(MixExperts, SendAllRowsToOneExpert) {
  const MixSpec spec{.experts = 5, .chosen = 1, .width = 24, .hidden = 16, .popular = 1};
  EXPECT_EQ(mix_faults(target, spec, {1, 8, 17, 30, 64, 97, 128, 129, 257}), "");
}

TEST_P(MixExperts, SkipExpertsWithoutRows) {
  for (const QuantFormat& format : {QuantFormat{}, kMxfp4}) {
    const MixSpec spec{.experts = 40, .chosen = 3, .width = 32, .hidden = 8, .format = format, .popular = 5};
    EXPECT_EQ(mix_faults(target, spec, {2, 20, 90, 330}), "") << describe(format);
  }
}

TEST_P(MixExperts, ApplyEachActivation) {
  for (const Activation activation : {Activation::Relu, Activation::ReluSquared, Activation::GeluTanh,
                                      Activation::GeluTanhGate, Activation::ClampedGate}) {
    const MixSpec spec{4, 2, 24, 19, {}, activation, activation != Activation::Relu};
    EXPECT_EQ(mix_faults(target, spec, {3, 60}), "") << static_cast<int>(activation);
  }
}

TEST_P(MixExperts, StartFromASharedExpertsResult) {
  for (const bool weighted : {false, true}) {
    const MixSpec spec{4, 2, 21, 16, {}, Activation::SiluGate, false, true, weighted};
    EXPECT_EQ(mix_faults(target, spec, {1, 10}, weighted ? Layout::Aligned : Layout::Unaligned), "")
        << weighted;
  }
}

TEST_P(MixExperts, ReadQuantizedWeights) {
  for (const QuantFormat& format : quantized_formats()) {
    const MixSpec spec{
        .experts = 2, .chosen = 1, .width = 150, .hidden = 36, .format = format, .biases = true};
    EXPECT_EQ(mix_faults(target, spec, {3, 14, 50}), "") << describe(format);
  }
}

TEST_P(MixExperts, OrderEachExpertsInputs) {
  for (const QuantFormat& format :
       {QuantFormat{Quantization::Int4, 32, DType::F16, true}, {Quantization::Fp8, 32}}) {
    const MixSpec spec{
        .experts = 4, .chosen = 2, .width = 40, .hidden = 21, .format = format, .ordered = true};
    EXPECT_EQ(mix_faults(target, spec, each_kernel(), Layout::Unaligned), "") << describe(format);
  }
}

TEST_P(MixExperts, KeepARowOfNansToItself) {
  for (const int rows : each_kernel())
    EXPECT_EQ(
        mix_faults(target, {.experts = 4, .chosen = 2, .width = 24, .hidden = 16, .nan_row = 1}, {rows}), "")
        << rows;
}

Outcome solve_exactly(const Target& target, const Problem& problem, const Arrangement& arrangement) {
  Rig rig(target, {.deterministic = target.gpu()});
  return solve(rig, problem, arrangement);
}

TEST_P(MixExperts, GiveTheSameBitsInAnyBatch) {
  const Lengths lengths = {55};
  for (const QuantFormat& format : {QuantFormat{}, kFp8ByRow, kMxfp4}) {
    const Problem problem =
        mix_problem(target, lengths, {4, 2, 264, 8, format, Activation::ClampedGate, true, true, true});
    const Outcome together = solve_exactly(target, problem, {all_at_once(lengths)});
    EXPECT_EQ(together.faults, "") << describe(format);
    EXPECT_EQ(difference(solve_exactly(target, problem, {in_chunks(lengths, {1, 7, 11, 36})}), together), "")
        << describe(format);
  }
}

TEST_P(MixExperts, ReplayWithOtherChoices) {
  for (const int sequences : {4, 16, 56}) {
    // Sequences end, so that the later steps are padded.
    Lengths lengths(sequences, 4);
    lengths[1] = 2;
    const Problem problem =
        mix_problem(target, lengths, {.experts = 4, .chosen = 2, .width = 16, .hidden = 9});
    EXPECT_EQ(faults(target, problem, {.schedule = in_chunks(lengths, {1}), .replayable = true}), "")
        << sequences;
  }
}

LOCKSTEP_OP_SUITE(ExpertsOnEachDevice, one_target_per_device());

TEST_P(ExpertsOnEachDevice, ReachFarRows) {
  EXPECT_EQ(mix_faults(target, {4, 2, 32, 8}, {20, 4}, Layout::Far), "");
}

TEST_P(ExpertsOnEachDevice, AreSummedOverRanks) {
  on_ranks(2, [&](Group& group) {
    const MixSpec spec{.experts = 4,
                       .chosen = 2,
                       .width = 40,
                       .hidden = 11,
                       .adds_to_out = true,
                       .shared_weights = true,
                       .reduce = true,
                       .share = {group.rank(), 2}};
    Rig rig(target, {.local_rank = group.rank()}, &group);
    EXPECT_EQ(solve(rig, mix_problem(target, {60, 5, 4}, spec), {.replayable = true}).faults, "");
  });
}

}  // namespace
}  // namespace lockstep::test
