// Whole fixtures on a GPU, in each precision, against the CPU back end in fp32. The steps have up to 69 rows
// and decode up to 24 sequences, so they reach cuBLASLt, the tensor-core kernels and graph replay.
#include <cmath>
#include <cstdlib>

#include "backend/cpu/cpu_backend.h"
#include "backend/lone_group.h"
#include "engine/gpu_check/operands.h"
#include "engine/gpu_check/trial_steps.h"
#include "models/loading/model_source.h"
#include "ops/suite.h"

namespace lockstep::test {
namespace {

constexpr const char* kFixtures[] = {"llama-exact", "gptj", "gpt2", "gemma2", "qwen3", "mamba", "mamba2"};

// A bundle has its fixtures beside it.
std::filesystem::path fixture_folder(const char* name) {
  const char* moved = std::getenv("LOCKSTEP_TEST_FIXTURES");
  return std::filesystem::path(moved != nullptr ? moved : LOCKSTEP_FIXTURES) / name;
}

// Every row of logits that the steps give, one after another.
Floats logits_of(Backend& backend, const ModelSource& source, Quantization quantization) {
  const ModelLayout layout{
      .quantization = quantization,
      .limits = {
          .rows = 128, .runs = 24, .outputs = 24, .samples = 24, .positions = 128, .page_entries = 64}};
  const ModelNeeds needs = source.needs(backend, layout);
  backend.join(lone_group());
  backend.prepare(needs.workload);
  const std::unique_ptr<Model> model = source.load(backend, layout);
  const TrialSteps job =
      make_trial_steps(layout.limits, source.info().has_attention(), {0, source.info().vocab}, 3);
  TrialMemory memory(backend);
  const Caches caches = memory.caches(job.blocks, needs.block_bytes);
  Floats logits;
  for (const auto& [batch, replayable] : job.steps) {
    backend.executor().run(batch, replayable,
                           [&](const Step& step) { model->forward(backend.ops(), step, caches); });
    const Floats rows = memory.read(model->logits().first_rows(std::ssize(batch.output_rows)));
    logits.insert(logits.end(), rows.begin(), rows.end());
  }
  return logits;
}

// Two layers round about 25 times on the way to a logit. Such errors add as a random walk, to 5 times a
// single one, which is typically 0.4 of its bound. Softmax, gates and norms magnify that, for which four
// times is allowed: 8 times the bound of one rounding.
constexpr double kRoundings = 8;
// Random models magnify far more on a few rows, so a single row must only be nearer to the right one than
// half of the way to an unrelated one.
constexpr double kMostErrorOfARow = 0.7;

// Errors are lengths, as shares of the right logits' length.
void expect_near_the_cpu(const Target& target, double roundoff, Quantization quantization,
                         std::optional<KvType> kv_type = {},
                         std::span<const char* const> fixtures = kFixtures) {
  for (const char* fixture : fixtures) {
    const std::unique_ptr<ModelSource> source = open_model(fixture_folder(fixture), {});
    const Floats found = logits_of(*target.make({.kv_type = kv_type}), *source, quantization);
    const Floats wanted = logits_of(*make_cpu_backend({.dtype = DType::F32}), *source,
                                    quantization == Quantization::Fp8 ? Quantization::None : quantization);
    const auto error_of = [&](size_t first, size_t count) {
      double errors = 0;
      double squares = 0;
      for (size_t i = first; i < first + count; ++i) {
        errors += std::pow(found[i] - wanted[i], 2);
        squares += std::pow(wanted[i], 2);
      }
      return std::sqrt(errors / squares);
    };
    const double error = error_of(0, wanted.size());
    // For whoever first runs this on a new GPU.
    fmt::print("{}: {:.3g} of {:.3g}\n", fixture, error, kRoundings * roundoff);
    EXPECT_LT(error, kRoundings * roundoff) << fixture;
    const size_t vocab = source->info().vocab;
    for (size_t row = 0; row < wanted.size() / vocab; ++row)
      ASSERT_LT(error_of(row * vocab, vocab), kMostErrorOfARow) << fixture << ", row " << row;
  }
}

// fp32's own roundings are smaller than the error of fast exponentials and long sums.
double roundoff_of(const Target& target) { return std::max(roundoff(target.dtype), kFp32Noise); }

LOCKSTEP_OP_SUITE(WholeModels, gpu_targets());

TEST_P(WholeModels, MatchTheCpu) { expect_near_the_cpu(target, roundoff_of(target), Quantization::None); }

// Both have the same int4 weights. The CPU also rounds each input, by up to 2^-8 of the largest in its group,
// which is about twice a typical one.
TEST_P(WholeModels, MatchTheCpuInInt4) {
  expect_near_the_cpu(target, roundoff_of(target) + 0x1p-7, Quantization::Int4);
}

TEST_P(WholeModels, MatchTheCpuInPublishedFormats) {
  constexpr const char* kIntegers[] = {"quantized/awq-neox", "quantized/gptq-desc-act",
                                       "quantized/gptq-int8"};
  expect_near_the_cpu(target, roundoff_of(target) + 0x1p-7, Quantization::None, {}, kIntegers);
  expect_near_the_cpu(target, roundoff_of(target), Quantization::None, {}, std::array{"quantized/fp8-block"});
  expect_near_the_cpu(target, kFp8Roundoff, Quantization::None, {}, std::array{"quantized/ct-fp8"});
}

TEST_P(WholeModels, MatchTheCpuInFp8) {
  expect_near_the_cpu(target, kFp8Roundoff, Quantization::Fp8, KvType::Fp8);
}

}  // namespace
}  // namespace lockstep::test
