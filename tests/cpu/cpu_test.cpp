// What is particular to the CPU back end. The op suite in tests/ops checks its arithmetic.
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/gemm.h"
#include "ops/suite.h"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<Target> cpu_targets(std::initializer_list<DType> dtypes) {
  std::vector<Target> targets = all_targets();
  std::erase_if(targets,
                [&](const Target& t) { return t.gpu() || std::ranges::count(dtypes, t.dtype) == 0; });
  return targets;
}

class CpuPath : public testing::Test {
 protected:
  void SetUp() override { unsetenv("LOCKSTEP_CPU_PATH"); }
  void TearDown() override { unsetenv("LOCKSTEP_CPU_PATH"); }
};

TEST_F(CpuPath, IsTheFastestUnlessOneIsNamed) {
  EXPECT_EQ(cpu_paths().back(), "portable");
  EXPECT_THAT(make_cpu_backend({})->info().description, HasSubstr("(" + cpu_paths().front() + ", 1 thread)"));
  for (const std::string& path : cpu_paths()) {
    setenv("LOCKSTEP_CPU_PATH", path.c_str(), 1);
    EXPECT_THAT(make_cpu_backend({.threads = 2})->info().description, HasSubstr("(" + path + ", 2 threads)"));
    EXPECT_THAT(make_cpu_backend({}, "portable")->info().description, HasSubstr("(portable"));
  }
}

TEST_F(CpuPath, ThatIsUnknownIsRefusedWithThoseThatWork) {
  setenv("LOCKSTEP_CPU_PATH", "mmx", 1);
  EXPECT_THAT(
      [] { make_cpu_backend({}); },
      ThrowsMessage<Error>(AllOf(HasSubstr("LOCKSTEP_CPU_PATH"), HasSubstr("mmx"), HasSubstr("portable"))));
}

TEST_F(CpuPath, AndThreadCountKeyTheTuning) {
  std::set<std::string> identities;
  for (const std::string& path : cpu_paths()) {
    for (const int threads : {1, 2})
      identities.insert(make_cpu_backend({.threads = threads}, path)->tuner().identity());
  }
  // avx512-vnni takes the profiles of avx512.
  EXPECT_EQ(identities.size(), 2 * (cpu_paths().size() - std::ranges::count(cpu_paths(), "avx512-vnni")));
}

TEST(CpuOptions, KeepStoredSixteenBitTypesAndGiveFp32ElevenBits) {
  for (const std::string& path : cpu_paths()) {
    EXPECT_EQ(make_cpu_backend({.native_dtype = DType::F32}, path)->info().dtype, DType::F16);
    EXPECT_EQ(make_cpu_backend({.native_dtype = DType::BF16}, path)->info().dtype, DType::BF16);
    EXPECT_EQ(make_cpu_backend({.native_dtype = DType::F16}, path)->info().dtype, DType::F16);
  }
}

TEST(CpuOptions, KeepElevenBitsInTheCacheUnlessTheModelOrItsFlagSaysBf16) {
  // With one token, attention returns its value as the cache holds it.
  const auto through_cache = [](const BackendOptions& options) {
    const auto backend = make_cpu_backend(options);
    backend->prepare({.limits = {.rows = 1, .runs = 1, .positions = 1}, .head_dim = 1});
    const Buffer page = backend->memory().allocate(backend->memory().page_bytes(1, 1), Memory::Cache);
    std::array<float, 3> qkv = {1, 1, 1 + 0x1p-10F};
    const Matrix row = {reinterpret_cast<std::byte*>(qkv.data()), DType::F32, 1, 3, 3};
    backend->executor().run({{0}, {{.length = 1}}, {0}}, false, [&](const Step& step) {
      backend->ops().attention(step, {.q = row.columns(0, 1),
                                      .k = row.columns(1, 1),
                                      .v = row.columns(2, 1),
                                      .heads = 1,
                                      .kv_heads = 1,
                                      .head_dim = 1,
                                      .scale = 1,
                                      .cache = {page.get(), 0}});
    });
    return qkv[0];
  };
  EXPECT_EQ(through_cache({.native_dtype = DType::F16}), 1 + 0x1p-10F);
  EXPECT_EQ(through_cache({.native_dtype = DType::F32}), 1 + 0x1p-10F);
  EXPECT_EQ(through_cache({.native_dtype = DType::BF16}), 1);
  EXPECT_EQ(through_cache({.dtype = DType::BF16, .native_dtype = DType::F16}), 1 + 0x1p-10F);
  EXPECT_EQ(through_cache({.native_dtype = DType::F16, .kv_type = KvType::BF16}), 1);
}

TEST(CpuOptions, RefuseWhatOnlyAGpuHas) {
  EXPECT_THAT([] { make_cpu_backend({.kv_type = KvType::Fp8}); },
              ThrowsMessage<Error>(HasSubstr("--kv-dtype")));
  EXPECT_THAT([] { make_cpu_backend({.threads = 0}); }, ThrowsMessage<Error>(HasSubstr("at least 1 thread")));
}

TEST(ThreadPool, RunsEachTaskOnceAndShowsTheCallerItsWrites) {
  for (const int threads : {2, 7}) {
    cpu::ThreadPool pool(threads);
    for (int round = 0; round < 3000; ++round) {
      if (round % 500 == 0) usleep(2000);  // The workers fall asleep.
      std::vector<int> runs(round % 23);
      pool.for_each(std::ssize(runs), cpu::ThreadPool::kAlwaysShare,
                    [&](int64_t task, int) { ++runs[task]; });
      ASSERT_THAT(runs, Each(1));
    }
  }
}

TEST(ThreadPool, RunsMoreTasksThanOneRoundCanCount) {
  cpu::ThreadPool pool(2);
  std::vector<int> runs(200'000);
  pool.for_each(std::ssize(runs), cpu::ThreadPool::kAlwaysShare, [&](int64_t task, int) { ++runs[task]; });
  EXPECT_EQ(std::ranges::count(runs, 1), std::ssize(runs));
}

TEST(ThreadPool, FinishesTheShareOfAThreadThatIsHeldUp) {
  cpu::ThreadPool pool(2);
  for (const int64_t held_up : {0, 10}) {  // The first task of each share.
    std::atomic<int> finished = 0;
    pool.for_each(20, cpu::ThreadPool::kAlwaysShare, [&](int64_t task, int) {
      while (task == held_up && finished < 19) std::this_thread::yield();
      ++finished;
    });
    EXPECT_EQ(finished, 20);
  }
}

TEST(ThreadPool, WakesSleepingWorkersAndGivesEachItsOwnNumber) {
  cpu::ThreadPool pool(3);
  usleep(5000);
  std::atomic<int> arrived = 0;
  std::vector<int> numbers(3);
  pool.for_each(3, cpu::ThreadPool::kAlwaysShare, [&](int64_t task, int thread) {
    numbers[task] = thread;
    for (++arrived; arrived < 3;) std::this_thread::yield();
  });
  EXPECT_THAT(numbers, testing::UnorderedElementsAre(0, 1, 2));
}

TEST(HostMemory, IsCommittedOnlyWhereTouched) {
  constexpr int64_t kBytes = int64_t{1} << 30;
  const Buffer cache = make_cpu_backend({})->memory().allocate(kBytes, Memory::Cache);
  cache.get()[kBytes / 2] = std::byte{1};
  std::vector<unsigned char> pages(kBytes / getpagesize());
  ASSERT_EQ(mincore(cache.get(), kBytes, pages.data()), 0);
  EXPECT_EQ(pages[pages.size() / 2] & 1, 1);
  EXPECT_EQ(pages.front() & 1, 0);
  EXPECT_EQ(pages.back() & 1, 0);
}

LOCKSTEP_OP_SUITE(CpuSchedule, cpu_targets({DType::F32, DType::BF16}));

// Large enough for several row blocks, and for several blocks in a panel.
TEST_P(CpuSchedule, ChangesNoBitOfAGemm) {
  // Blocks begin within these groups.
  const QuantFormat quantization = target.dtype == DType::F32
                                       ? QuantFormat{Quantization::Fp8, 160}
                                       : QuantFormat{Quantization::Int4, 160, DType::F16, true};
  for (const auto& [rows, spec] :
       {std::pair{300, LinearSpec{35, 90, quantization, true, Activation::GeluTanh}},
        {150, LinearSpec{35, 40}},  // Too few for each thread to keep to rows of its own.
        {17, LinearSpec{35, 4500, quantization}},
        {17, LinearSpec{35, 4500}}}) {
    const Problem problem = linear_problem(target, {rows}, spec);
    Rig alone(target);
    const Outcome expected = solve(alone, problem, {one_by_one({rows})});
    ASSERT_EQ(expected.faults, "");
    for (const cpu::GemmPlan& plan : cpu::gemm_plans()) {
      const GemmKey key = {row_bucket(rows), {spec.outputs, spec.inputs, spec.format}};
      Rig rig(target, {.threads = 3});
      rig->tuner().gemm_table().set(key, std::string(plan.name));
      EXPECT_EQ(difference(solve(rig, problem, {all_at_once({rows})}), expected), "") << plan.name;
      EXPECT_TRUE(rig->tuner().gemm_table().hits().contains(key));
    }
  }
}

// Each height has a kernel of its own, or shares a taller one's.
TEST_P(CpuSchedule, ChangesNoBitOfAGemmWithTheHeightOfItsTile) {
  for (const QuantFormat& format : {QuantFormat{},
                                    {Quantization::Int8},
                                    {Quantization::Int8, 64, DType::F32, true},
                                    {Quantization::Int4},
                                    {Quantization::Int4, 32, DType::F16, true},
                                    kMxfp4,
                                    kFp8ByRow}) {
    for (int rows = 2; rows <= 13; ++rows) {
      const Problem problem = linear_problem(target, {rows}, {35, 150, format});
      Rig rig(target);
      const Outcome expected = solve(rig, problem, {one_by_one({rows})});
      ASSERT_EQ(expected.faults, "");
      EXPECT_EQ(difference(solve(rig, problem, {all_at_once({rows})}), expected), "")
          << describe(format) << ", " << rows << " rows";
    }
  }
}

// Large enough that each op is really shared out.
TEST_P(CpuSchedule, ChangesNoBitOfAnyOpWithTheThreadCount) {
  const Lengths lengths = {45, 1, 18, 3};
  for (const Problem& problem :
       {attention_problem(target, lengths, {6, 2, 40, 24, RotaryPairs::Halves}),
        conv_problem(target, lengths, {333, 4}), selective_scan_problem(target, lengths, {333, 16, 9}),
        ssd_scan_problem(target, lengths, {3, 72, 16, 2}), add_norm_problem(target, lengths, {333}),
        embed_problem(target, lengths, {70, 333})}) {
    Rig alone(target);
    const Outcome expected = solve(alone, problem);
    for (const int threads : {2, 9}) {
      Rig rig(target, {.threads = threads});
      EXPECT_EQ(difference(solve(rig, problem), expected), "") << threads << " threads";
    }
  }
}

LOCKSTEP_OP_SUITE(CpuNonFinite, cpu_targets({DType::F16, DType::BF16}));

TEST_P(CpuNonFinite, InputSpoilsItsOwnRowOfAGemmAndNoOther) {
  for (const QuantFormat& quantization :
       {QuantFormat{}, {Quantization::Int8}, {Quantization::Int4}, kFp8ByRow}) {
    for (const double poison : {double{NAN}, double{INFINITY}}) {
      for (const Activation activation :
           {Activation::None, Activation::GeluTanh, Activation::GeluErf, Activation::Silu}) {
        Problem problem = linear_problem(target, {3}, {20, 70, quantization, true, activation});
        problem.operands.front().before(1, 40) = poison;
        Rig rig(target);
        const Values out = solve(rig, problem, {all_at_once({3})}).results.front();
        for (int64_t i = 0; i < 3 * out.cols; ++i)
          ASSERT_EQ(std::isfinite(out.data[i]), i / out.cols != 1) << i;
      }
    }
  }
}

// A bf16 cache may hold two tokens' values in one word, so the token is tried in either half.
TEST_P(CpuNonFinite, KeyOrValueSpoilsOnlyTheTokensThatSeeIt) {
  constexpr int kRows = 20;
  for (const int operand : {0, 1}) {
    for (const int64_t token : {6, 7}) {
      for (const int64_t window : {kRows, 9, 10}) {
        Problem problem =
            attention_problem(target, {kRows}, {.heads = 1, .kv_heads = 1, .head_dim = 16, .window = window});
        problem.operands[operand].before(token, 3) = NAN;
        for (const auto& cuts : {all_at_once({kRows}), one_by_one({kRows})}) {
          Rig rig(target);
          const Values out = solve(rig, problem, {cuts}).results.front();
          for (int64_t row = 0; row < kRows; ++row)
            EXPECT_EQ(std::isnan(out(row, 3)), row >= token && row < token + window) << row;
        }
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::test
