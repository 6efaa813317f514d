// What holds across steps and ranks: equal bits, replay, sums over ranks, tuning.
#include <cmath>

#include "ops/delta_references.h"
#include "ops/sequence_references.h"
#include "ops/suite.h"

namespace lockstep::test {
namespace {

using NamedProblems = std::vector<std::pair<std::string, Problem>>;

NamedProblems one_of_each(const Target& target, const Lengths& lengths) {
  NamedProblems problems;
  problems.emplace_back("embed", embed_problem(target, lengths, {50, 24}));
  problems.emplace_back("linear",
                        linear_problem(target, lengths, {40, 600, {}, true, Activation::GeluTanh, 8}));
  problems.emplace_back("gate", linear_problem(target, lengths, {36, 87, {}, false, Activation::SiluGate}));
  for (const QuantFormat& q :
       {QuantFormat{Quantization::Int8}, {Quantization::Int4, 64, DType::F16, true}, {Quantization::Fp8, 64}})
    problems.emplace_back(name_of(q.element), linear_problem(target, lengths, {24, 96, q}));
  problems.emplace_back(
      "ordered",
      linear_problem(target, lengths,
                     {.outputs = 24, .inputs = 50, .format = {Quantization::Int4}, .ordered_cols = 64}));
  problems.emplace_back("add_norm", add_norm_problem(target, lengths, {.width = 87, .positions = true}));
  problems.emplace_back("group_norm", group_norm_problem(target, lengths, {60, 20}));
  problems.emplace_back("attention 64", attention_problem(target, lengths, {2, 1, 64, 32}));
  problems.emplace_back("attention 12", attention_problem(target, lengths, {2, 2, 12, 4}));
  for (const int64_t window : {2, 19}) {
    const AttentionSpec spec{.heads = 1,
                             .kv_heads = 1,
                             .head_dim = 40,
                             .rotary_dim = 8,
                             .window = window,
                             .score_cap = 2,
                             .key_bias = true,
                             .long_table = true};
    problems.emplace_back("attention with a window of " + std::to_string(window),
                          attention_problem(target, lengths, spec));
  }
  problems.emplace_back("attention with sinks", attention_problem(target, lengths, {2, 1, 32}, {1, 3}));
  problems.emplace_back("conv", conv_problem(target, lengths, {20, 4}));
  problems.emplace_back("selective_scan", selective_scan_problem(target, lengths, {20, 16, 6}));
  problems.emplace_back("ssd_scan", ssd_scan_problem(target, lengths, {1, 64, 64, 1}));
  problems.emplace_back("delta_scan", delta_scan_problem(target, lengths, {1, 2, 16, 24}));
  problems.emplace_back("sigmoid gate", gate_problem(target, lengths, 21, false));
  return problems;
}

// On a GPU the promise of equal bits is an option.
Outcome solve_exactly(const Target& target, const Problem& problem, const Arrangement& arrangement,
                      int threads = 1) {
  Rig rig(target, {.threads = threads, .deterministic = target.gpu()});
  return solve(rig, problem, arrangement);
}

LOCKSTEP_OP_SUITE(Steps, all_targets());

TEST_P(Steps, GiveTheSameBitsAloneBatchedAndInChunks) {
  const Lengths lengths = {75, 1, 18};
  for (const auto& [name, problem] : one_of_each(target, lengths)) {
    SCOPED_TRACE(name);
    const Outcome batched = solve_exactly(target, problem, {all_at_once(lengths)});
    EXPECT_EQ(difference(solve_exactly(target, problem, {one_by_one(lengths)}), batched), "") << "alone";
    const Arrangement chunks{in_chunks(lengths, {1, 7, 1, 1, 30, 2, 1})};
    EXPECT_EQ(difference(solve_exactly(target, problem, chunks), batched), "") << "in chunks";
    if (target.gpu()) continue;
    EXPECT_EQ(difference(solve_exactly(target, problem, {}, 3), batched), "") << "on 3 threads";
  }
}

TEST_P(Steps, ReplayAsTheyRunEagerly) {
  // Sequences join and leave, so each recording meets other runs, positions and amounts of padding.
  const Lengths lengths = {21, 5, 7, 3, 4};
  const Schedule schedule = {{14, 2, 0, 0, 0}, {1, 1, 1, 0, 0}, {1, 1, 1, 1, 0}, {1, 0, 1, 0, 1},
                             {1, 1, 1, 1, 1},  {0, 0, 1, 1, 1}, {1, 0, 0, 0, 0}, {0, 0, 1, 0, 0},
                             {1, 0, 1, 0, 1},  {1, 0, 0, 0, 0}};
  for (const auto& [name, problem] : one_of_each(target, lengths)) {
    SCOPED_TRACE(name);
    const Arrangement replayed{.schedule = schedule, .replayable = true};
    EXPECT_EQ(
        difference(solve_exactly(target, problem, replayed), solve_exactly(target, problem, {schedule})), "");
    if (target.gpu()) {
      EXPECT_EQ(faults(target, problem, replayed), "");
    }
  }
}

TEST_P(Steps, GatherTheWantedRows) {
  for (const Layout layout : {Layout::Aligned, Layout::Unaligned}) {
    Rig rig(target);
    rig->prepare({.limits = {.rows = 9, .runs = 1, .outputs = 4, .samples = 4, .positions = 9}, .vocab = 16});
    const Values values = Random(1).values(9, 1100, -1, 1, target.dtype);
    const Matrix in = rig.matrix(target.activations(), 9, values.cols, layout);
    const Matrix out = rig.matrix(target.activations(), 4, values.cols, layout);
    rig.write(in, values);
    for (const std::vector<int32_t>& wanted : {std::vector{0, 3, 4, 8}, {7}, {}}) {
      rig->executor().run({std::vector<int32_t>(9), {{.length = 9}}, {}, wanted}, false,
                          [&](const Step& step) {
                            if (step.outputs > 0)
                              rig->ops().gather_rows(step, {in, out.first_rows(step.outputs)});
                          });
      Values expected(std::ssize(wanted), values.cols);
      for (int64_t i = 0; i < expected.rows; ++i) expected.copy_row(i, values, wanted[i]);
      EXPECT_EQ(difference(rig.read(out.first_rows(expected.rows)), expected), "");
    }
    EXPECT_FALSE(rig.wrote_out_of_bounds());
  }
}

TEST_P(Steps, MayBeQueuedWithoutWaiting) {
  constexpr int kSteps = 12;
  Rig rig(target);
  const Weights table(Random(1).values(kSteps, 16, -1, 1, target.dtype), target.dtype);
  rig->prepare({.limits = {1, 1, 1, 1, kSteps, 0}, .vocab = kSteps, .gemms = {table.shape}});
  const PackedMatrix packed = rig.pack(table);
  const Matrix out = rig.matrix(target.activations(), 1, 16, Layout::Aligned, Memory::Collective);
  const Matrix kept = rig.matrix(target.activations(), kSteps, 16);
  for (int i = 0; i < kSteps; ++i) {
    rig->executor().run({{i}, {{.length = 1, .position = i}}, {}, {0}}, true,
                        [&](const Step& step) { rig->ops().embed(step, {packed, 0, out}); });
    rig->memory().copy(kept.row(i), out.data, 16 * size_of(out.dtype));
  }
  EXPECT_EQ(difference(rig.read(kept), table.values), "");
}

TEST_P(Steps, MultiplyRandomWeightsOfTheGivenSize) {
  constexpr int kSize = 64;
  Values identity(kSize, kSize);
  for (int i = 0; i < kSize; ++i) identity(i, i) = 1;
  std::vector<QuantFormat> formats = quantized_formats();
  formats.emplace_back();
  for (const QuantFormat& q : formats) {
    Rig rig(target);
    const Weights zeros(Values(kSize, kSize), target.dtype, q);
    rig->prepare({.limits = {kSize, 1, 1, 1, kSize, 0}, .vocab = 16, .gemms = {zeros.shape}});
    const LinearArgs args{.in = rig.matrix(target.activations(), kSize, kSize),
                          .weight = rig.pack(zeros),
                          .out = rig.matrix(DType::F32, kSize, kSize)};
    rig->memory().fill_random(args.weight, 7, 0.5F);
    rig.write(args.in, identity);
    rig->executor().run({std::vector<int32_t>(kSize), {{.length = kSize}}}, false,
                        [&](const Step&) { rig->ops().linear(args); });
    double squares = 0;
    for (const double weight : rig.read(args.out).data) squares += weight * weight;
    EXPECT_NEAR(std::sqrt(squares) / kSize, 0.5 / std::sqrt(3), 0.06) << describe(q);
  }
}

LOCKSTEP_OP_SUITE(Ranks, all_targets());

TEST_P(Ranks, SumTheirShares) {
  const Lengths lengths = {21, 6, 5};
  // Ranks on one GPU cannot use NCCL, so they take another path.
  for (const auto& [ranks, one_device] : {std::pair{2, false}, {3, false}, {2, true}}) {
    if (one_device && !target.gpu()) continue;
    on_ranks(ranks, [&, ranks = ranks, one_device = one_device](Group& group) {
      const Share share{group.rank(), ranks};
      int index = 0;
      for (const Problem& problem : {
               embed_problem(target, lengths, {.vocab = 37, .width = 20, .share = share}),
               linear_problem(target, lengths, {.outputs = 40, .inputs = 24, .reduce = true, .share = share}),
               linear_problem(target, lengths, {21, 9, {}, false, {}, 0, true, true, share}),
               group_norm_problem(target, lengths, {100, 20, GroupNormScope::AllRanks, true, share}),
           }) {
        Rig rig(target, {.local_rank = one_device ? 0 : group.rank()}, &group);
        EXPECT_EQ(solve(rig, problem, {.replayable = true}).faults, "")
            << "problem " << index++ << " on rank " << group.rank() << " of " << ranks;
      }
    });
  }
}

TEST_P(Ranks, SumALongPrompt) {
  on_ranks(2, [&](Group& group) {
    const LinearSpec spec{.outputs = 31, .inputs = 16, .reduce = true, .share = {group.rank(), 2}};
    Rig rig(target, {.local_rank = group.rank()}, &group);
    EXPECT_EQ(solve(rig, linear_problem(target, {2100}, spec), {{{2100}}}).faults, "");
  });
}

TEST_P(Ranks, SumInAnOrderThatDoesNotDependOnTheBatch) {
  const Lengths lengths = {33, 1, 6};
  on_ranks(3, [&](Group& group) {
    const Problem problem = linear_problem(
        target, lengths, {.outputs = 47, .inputs = 16, .reduce = true, .share = {group.rank(), 3}});
    const auto run = [&](const Schedule& schedule) {
      Rig rig(target, {.local_rank = group.rank(), .deterministic = target.gpu()}, &group);
      return solve(rig, problem, {schedule});
    };
    const Outcome batched = run(all_at_once(lengths));
    EXPECT_EQ(difference(run(in_chunks(lengths, {1, 5, 11})), batched), "");
  });
}

LOCKSTEP_OP_SUITE(Tuning, all_targets());

TEST_P(Tuning, OffersOnlyCandidatesThatAreRightAndUsed) {
  for (const GemmKey& key : {GemmKey{1, {48, 64}}, {32, {48, 64}}, {4, {21, 87, {Quantization::Int8}}}}) {
    const Lengths lengths = {static_cast<int>(key.rows - key.rows / 4)};
    const Problem problem =
        linear_problem(target, lengths, {key.weight.rows, key.weight.cols, key.weight.format, true});
    const std::vector<GemmTiming> timings = target.make({})->tuner().time_gemm(key);
    ASSERT_FALSE(timings.empty());
    const Outcome untuned = solve_exactly(target, problem, {{lengths}});
    for (const auto& [choice, seconds] : timings) {
      SCOPED_TRACE(choice);
      EXPECT_GT(seconds, 0);
      EXPECT_EQ(choice.find_first_of(" \t\r\n"), std::string::npos);
      Rig rig(target);
      rig->tuner().gemm_table().set(key, choice);
      EXPECT_EQ(solve(rig, problem, {{lengths}}).faults, "");
      EXPECT_TRUE(rig->tuner().gemm_table().hits().contains(key));

      Rig exact(target, {.deterministic = target.gpu()});
      exact->tuner().gemm_table().set(key, choice);
      EXPECT_EQ(difference(solve(exact, problem, {{lengths}}), untuned), "");
    }
  }
}

TEST_P(Tuning, SurvivesChoicesThatAreDamagedOrMeantForAnotherShape) {
  const GemmKey key{32, {21, 87}};
  const Problem problem = linear_problem(target, {32}, {21, 87});
  const auto is_missed = [&](const std::string& choice) {
    Rig rig(target);
    rig->tuner().gemm_table().set(key, choice);
    EXPECT_EQ(solve(rig, problem, {{{32}}}).faults, "") << choice;
    return rig->tuner().gemm_table().misses().contains(key);
  };
  for (const char* choice : {"", "bogus", "-1", "99999999999999999999"})
    EXPECT_TRUE(is_missed(choice)) << choice;
  for (const GemmKey& other : {GemmKey{1, {64, 64}}, {32, {64, 64}}}) {
    const std::vector<GemmTiming> timings = target.make({})->tuner().time_gemm(other);
    for (std::string choice : {timings.front().choice, timings.back().choice}) {
      is_missed(choice);
      is_missed(choice.substr(0, choice.size() / 2));
      for (const char digit : {'9', '0'}) {
        for (char& c : choice) c = c >= '0' && c <= '9' ? digit : c;
        is_missed(choice);
      }
    }
  }
}

TEST_P(Tuning, IsKeyedByOneWord) {
  const std::string identity = target.make({})->tuner().identity();
  EXPECT_FALSE(identity.empty());
  EXPECT_EQ(identity.find_first_of(" \t\r\n"), std::string::npos) << identity;
}

}  // namespace
}  // namespace lockstep::test
