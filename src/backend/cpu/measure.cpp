#include "backend/cpu/measure.h"

#include <array>
#include <cstring>

#include "backend/cpu/gemm.h"
#include "backend/cpu/packing.h"
#include "backend/cpu/processor.h"
#include "core/philox.h"
#include "core/resource_limits.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;

template <class Work>
double seconds_for(const Work& work) {
  const double start = now_seconds();
  work();
  return now_seconds() - start;
}

// Whether a plan would do anything that the default does not.
bool differs_from_default(const GemmPlan& plan, const Kernels& kernels, const PanelLayout& layout,
                          int64_t rows, int threads) {
  const GemmPlan& usual = gemm_plans().front();
  const bool many_tiles = rows > kernels.tallest_tile(layout.format);
  return ceil_div(rows, plan.block_rows) != ceil_div(rows, usual.block_rows) ||
         (many_tiles && ceil_div(layout.panel_bytes(), plan.block_bytes) !=
                            ceil_div(layout.panel_bytes(), usual.block_bytes)) ||
         (many_tiles && plan.short_tiles) || plan.prefetch_bytes != usual.prefetch_bytes ||
         (threads > 1 && (plan.one_thread || (many_tiles && plan.row_parts > 1)));
}

// A GEMM on random data whose weights are never in cache, as in a model that is larger than the cache.
class Trial {
 public:
  Trial(const Kernels& kernels, ThreadPool& pool, DType dtype, int64_t rows, const MatrixShape& shape)
      : gemm_(kernels, pool, dtype, {&shape, 1}, rows),
        shape_(shape),
        in_(rows * shape.cols),
        out_(rows * shape.rows) {
    PanelLayout all = panel_layout(kernels, dtype, shape);
    matrix_bytes_ = all.bytes();
    copies_ = std::clamp<int64_t>(ceil_div(2 * last_level_cache_bytes(), matrix_bytes_), 1, 1024);
    all.panels *= copies_;
    weights_ = allocate_host(all.bytes());
    fill_panels(pool, all, weights_.get(), 1, 0.1F);
    for (size_t i = 0; i < in_.size(); ++i)
      in_[i] = unit_interval(static_cast<uint32_t>(i) * 0x9E3779B9U) - 0.5F;
  }

  const std::vector<float>& result(const GemmPlan& plan) {
    std::ranges::fill(out_, 0.0F);
    run(plan, 0);
    return out_;
  }

  // Of one run, over enough of them for the clock.
  double seconds(const GemmPlan& plan) {
    const double start = now_seconds();
    for (int runs = 1;; ++runs) {
      run(plan, ++next_copy_ % copies_);
      const double elapsed = now_seconds() - start;
      if (elapsed > 5e-4) return elapsed / runs;
    }
  }

 private:
  void run(const GemmPlan& plan, int64_t copy) {
    const auto rows = static_cast<int64_t>(in_.size()) / shape_.cols;
    gemm_.run(
        {.in = {reinterpret_cast<std::byte*>(in_.data()), DType::F32, rows, shape_.cols, shape_.cols},
         .weight = {weights_.get() + copy * matrix_bytes_, shape_},
         .out = {reinterpret_cast<std::byte*>(out_.data()), DType::F32, rows, shape_.rows, shape_.rows}},
        plan);
  }

  Gemm gemm_;
  MatrixShape shape_;
  std::vector<float> in_;
  std::vector<float> out_;
  Buffer weights_;
  int64_t matrix_bytes_ = 0;
  int64_t copies_ = 0;
  int64_t next_copy_ = 0;
};

// The best of several ways to read, since processors differ in which they favour.
double read_bandwidth(const Kernels& kernels, ThreadPool& pool) {
  constexpr int64_t kPiece = 4 * kMebibyte;
  const int64_t wanted = std::max(512 * kMebibyte, 8 * last_level_cache_bytes());
  const int64_t room = std::min(available_host_bytes(), reservable_bytes());
  const int64_t pieces = ceil_div(std::min(wanted, room / 4) + 1, kPiece);
  const Buffer memory = allocate_host(pieces * kPiece);
  pool.for_each(pieces, ThreadPool::kAlwaysShare,
                [&](int64_t piece, int) { std::memset(memory.get() + piece * kPiece, 1, kPiece); });
  double best = 0;
  const double deadline = now_seconds() + 0.4;
  do {
    for (const int streams : {1, 2}) {
      for (const int64_t prefetch_bytes : {0, 4096}) {
        const double seconds = seconds_for([&] {
          pool.for_each(pieces, ThreadPool::kAlwaysShare, [&](int64_t piece, int) {
            kernels.read_memory(memory.get() + piece * kPiece, kPiece, streams, prefetch_bytes);
          });
        });
        best = std::max(best, static_cast<double>(pieces * kPiece) / seconds);
      }
    }
  } while (now_seconds() < deadline);
  return best;
}

// Multiply-adds on registers alone, which no GEMM can beat.
double multiply_rate(const Kernels& kernels, ThreadPool& pool, WeightFormat format) {
  constexpr int64_t kRounds = 200'000;
  const int64_t tasks = 32 * pool.size();
  const double operations = kernels.spin_multiplier(format, kRounds) * static_cast<double>(tasks);
  double best = 0;
  const double deadline = now_seconds() + 0.25;
  do {
    const double seconds = seconds_for([&] {
      pool.for_each(tasks, ThreadPool::kAlwaysShare,
                    [&](int64_t, int) { kernels.spin_multiplier(format, kRounds); });
    });
    best = std::max(best, operations / seconds);
  } while (now_seconds() < deadline);
  return best;
}

}  // namespace

std::vector<GemmTiming> time_gemm_plans(const Kernels& kernels, ThreadPool& pool, DType dtype,
                                        const GemmKey& key) {
  // Further row blocks and panels only repeat the same work, so a large GEMM is timed in part.
  const int64_t rows = std::min<int64_t>(key.rows, 512);
  MatrixShape shape = key.weight;
  const int64_t weights_per_thread = std::min(8 * kMebibyte, 512 * kMebibyte / rows);
  const int64_t outputs_per_thread = std::max(8 * kernels.panel_width, weights_per_thread / shape.cols);
  shape.rows = std::min(shape.rows, pool.size() * round_up(outputs_per_thread, kernels.panel_width));
  const double scale =
      static_cast<double>(key.rows * key.weight.rows) / static_cast<double>(rows * shape.rows);

  Trial trial(kernels, pool, dtype, rows, shape);
  std::vector<const GemmPlan*> plans = {&gemm_plans().front()};
  const std::vector<float> expected = trial.result(*plans.front());
  for (const GemmPlan& plan : gemm_plans()) {
    if (differs_from_default(plan, kernels, panel_layout(kernels, dtype, shape), rows, pool.size()) &&
        trial.result(plan) == expected) {
      plans.push_back(&plan);
    }
  }

  std::vector<std::array<double, 7>> samples(plans.size());
  for (size_t round = 0; round < samples.front().size(); ++round) {
    for (size_t i = 0; i < plans.size(); ++i) samples[i][round] = trial.seconds(*plans[i]);
  }
  // The default gets its second best time and the others their second worst, so that noise cannot unseat it.
  std::vector<GemmTiming> timings;
  for (size_t i = 0; i < plans.size(); ++i) {
    std::ranges::sort(samples[i]);
    timings.push_back({std::string(plans[i]->name), samples[i][i == 0 ? 1 : 5] * scale});
  }
  return timings;
}

Ceilings measure_ceilings(const Kernels& kernels, ThreadPool& pool, DType dtype) {
  return {read_bandwidth(kernels, pool),
          multiply_rate(kernels, pool, panel_layout(kernels, dtype, {}).format),
          multiply_rate(kernels, pool, WeightFormat::Int4)};
}

}  // namespace lockstep::cpu
