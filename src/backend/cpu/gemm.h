#pragma once

#include <array>
#include <span>
#include <string_view>

#include "backend/cpu/host_memory.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"

namespace lockstep::cpu {

// One way to schedule a GEMM. All give the same bits.
struct GemmPlan {
  std::string_view name;           // As kept in a tuning profile.
  int64_t block_rows = 256;        // Rows staged at a time; the weights are read once for each such block.
  int64_t block_bytes = 64 << 10;  // Of a panel, kept in cache while every tile passes over it.
  bool short_tiles = false;        // Two thirds of the tallest that the registers hold.
  int64_t prefetch_bytes = 4 << 10;
  int64_t row_parts = 1;  // Threads divide the panels, and the rows too into at least this many parts.
  bool one_thread = false;
};

// The first is the default.
std::span<const GemmPlan> gemm_plans();
// Null for an unknown name.
const GemmPlan* find_gemm_plan(std::string_view name);

// Sets the job's tile height and blocks for its rows, and returns how many tiles there are.
int64_t cut_into_tiles(const Kernels& kernels, const GemmPlan& plan, GemmJob& job);
// What a job of up to `rows` rows needs for GemmJob::staged, and for each thread's sums.
int64_t staged_bytes(const Kernels& kernels, DType dtype, std::span<const MatrixShape> shapes, int64_t rows);
int64_t sums_bytes(const Kernels& kernels, int64_t rows);

// Runs linear ops of up to `max_rows` rows with weights of the given shapes, in memory of its own.
class Gemm {
 public:
  Gemm(const Kernels& kernels, ThreadPool& pool, DType dtype, std::span<const MatrixShape> shapes,
       int64_t max_rows);

  static int64_t workspace_bytes(const Kernels& kernels, int threads, DType dtype,
                                 std::span<const MatrixShape> shapes, int64_t max_rows);

  // A step is expected to use the same weights, in the same order, as the one before.
  void begin_step() { calls_ = 0; }

  // Leaves args.reduce to the caller.
  void run(const LinearArgs& args, GemmPlan plan, bool softplus = false);

 private:
  struct Use {
    const std::byte* data = nullptr;
    int64_t panels = 0;
    int64_t panel_bytes = 0;
  };

  void run_block(GemmJob& job, const GemmPlan& plan);

  const Kernels& kernels_;
  ThreadPool& pool_;
  DType dtype_;
  int64_t staged_bytes_;
  Buffer staged_;
  ThreadScratch sums_;
  std::array<Use, 1024> uses_;  // By call within the step.
  uint64_t calls_ = 0;
};

}  // namespace lockstep::cpu
