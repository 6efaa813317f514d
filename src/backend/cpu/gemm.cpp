#include "backend/cpu/gemm.h"

#include "backend/cpu/packing.h"
#include "core/error.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kMaxBlockRows = 512;
// With this many rows for each thread, it pays for each to read all the weights and keep to its own rows,
// which then stay in its cache from one op to the next.
constexpr int64_t kRowsWorthOwning = 64;
constexpr int64_t kTaskBytes = 32 << 10;

constexpr std::array kPlans = {
    GemmPlan{.name = "default"},
    GemmPlan{.name = "block-16k", .block_bytes = 16 << 10},
    GemmPlan{.name = "block-256k", .block_bytes = 256 << 10},
    GemmPlan{.name = "rows-128", .block_rows = 128},
    GemmPlan{.name = "rows-512", .block_rows = kMaxBlockRows},
    GemmPlan{.name = "short-tiles", .short_tiles = true},
    GemmPlan{.name = "prefetch-none", .prefetch_bytes = 0},
    GemmPlan{.name = "prefetch-1k", .prefetch_bytes = 1 << 10},
    GemmPlan{.name = "prefetch-8k", .prefetch_bytes = 8 << 10},
    GemmPlan{.name = "split-rows", .row_parts = 2},
    GemmPlan{.name = "one-thread", .one_thread = true},
};

// With room for the last tile to be whole.
int64_t padded_block_rows(const Kernels& kernels, int64_t max_rows) {
  return std::min(max_rows, kMaxBlockRows) + 2 * kernels.max_tile_rows;
}

int64_t staged_row_bytes(const Kernels& kernels, const PanelLayout& layout) {
  return layout.chunks * staged_chunk_bytes(layout.format, kernels.bf16_dot);
}

}  // namespace

int64_t staged_bytes(const Kernels& kernels, DType dtype, std::span<const MatrixShape> shapes, int64_t rows) {
  int64_t row_bytes = 0;
  for (const MatrixShape& shape : shapes) {
    row_bytes = std::max(row_bytes, staged_row_bytes(kernels, panel_layout(kernels, dtype, shape)));
  }
  return row_bytes * padded_block_rows(kernels, rows);
}

int64_t sums_bytes(const Kernels& kernels, int64_t rows) {
  return padded_block_rows(kernels, rows) * kernels.panel_width * 4;
}

int64_t cut_into_tiles(const Kernels& kernels, const GemmPlan& plan, GemmJob& job) {
  const PanelLayout& layout = job.layout;
  const int64_t rows = job.args.in.rows;
  const int64_t tallest = kernels.tallest_tile(layout.format) * (plan.short_tiles ? 2 : 3) / 3;
  job.tile_rows = kernels.tile_rows_for(ceil_div(rows, ceil_div(rows, tallest)));
  const int64_t tiles = ceil_div(rows, job.tile_rows);
  job.block_chunks =
      tiles == 1 ? layout.chunks : ceil_div(layout.chunks, ceil_div(layout.panel_bytes(), plan.block_bytes));
  job.prefetch_bytes = plan.prefetch_bytes;
  return tiles;
}

std::span<const GemmPlan> gemm_plans() { return kPlans; }

const GemmPlan* find_gemm_plan(std::string_view name) {
  const auto* plan = std::ranges::find(kPlans, name, &GemmPlan::name);
  return plan == kPlans.end() ? nullptr : plan;
}

Gemm::Gemm(const Kernels& kernels, ThreadPool& pool, DType dtype, std::span<const MatrixShape> shapes,
           int64_t max_rows)
    : kernels_(kernels),
      pool_(pool),
      dtype_(dtype),
      staged_bytes_(staged_bytes(kernels, dtype, shapes, max_rows)),
      staged_(allocate_host(staged_bytes_)),
      sums_(pool.size(), sums_bytes(kernels, max_rows)) {}

int64_t Gemm::workspace_bytes(const Kernels& kernels, int threads, DType dtype,
                              std::span<const MatrixShape> shapes, int64_t max_rows) {
  return staged_bytes(kernels, dtype, shapes, max_rows) + threads * sums_bytes(kernels, max_rows);
}

void Gemm::run(const LinearArgs& args, GemmPlan plan, bool softplus) {
  if (!plan.one_thread && std::min(args.in.rows, kMaxBlockRows) >= kRowsWorthOwning * pool_.size()) {
    plan.row_parts = std::max<int64_t>(plan.row_parts, pool_.size());
    plan.block_rows = std::min(plan.block_rows * pool_.size(), kMaxBlockRows);
  }
  GemmJob job = {.args = args,
                 .softplus = softplus,
                 .layout = panel_layout(kernels_, dtype_, args.weight.shape),
                 .staged = staged_.get()};
  const int64_t blocks = ceil_div(args.in.rows, plan.block_rows);
  if (blocks == 0 || job.layout.panels == 0) return;
  uses_[calls_++ % uses_.size()] = {args.weight.data, job.layout.panels, job.layout.panel_bytes()};
  const int64_t block_rows = round_up(ceil_div(args.in.rows, blocks), kernels_.max_tile_rows);
  for (int64_t first = 0; first < args.in.rows; first += block_rows) {
    const int64_t rows = std::min(block_rows, args.in.rows - first);
    job.args.in = args.in.row_range(first, rows);
    job.args.out = args.out.row_range(first, rows);
    run_block(job, plan);
  }
}

void Gemm::run_block(GemmJob& job, const GemmPlan& plan) {
  const PanelLayout& layout = job.layout;
  const int64_t rows = job.args.in.rows;
  const int64_t tiles = cut_into_tiles(kernels_, plan, job);
  if (tiles * job.tile_rows * staged_row_bytes(kernels_, layout) > staged_bytes_) {
    fail("internal error: a GEMM of {} rows and {} inputs was not planned for", rows, job.args.in.cols);
  }

  const int64_t sharing = plan.one_thread ? 0 : 1;
  pool_.for_ranges(tiles, sharing * rows * job.args.in.cols / 4, [&](Range part, int) {
    kernels_.stage_inputs(job, {part.begin * job.tile_rows, std::min(rows, part.end * job.tile_rows)});
  });
  const Use& next = uses_[calls_ % uses_.size()];
  pool_.prefetch_when_idle(next.data, next.panels, next.panel_bytes);
  // A narrow matrix has too few panels to keep the threads evenly loaded.
  const int64_t parts = std::min(
      tiles,
      std::max(plan.row_parts, std::min<int64_t>(pool_.size(), ceil_div(4 * pool_.size(), layout.panels))));
  // Short panels are taken several at a time, or claiming them would cost more than multiplying by them.
  const int64_t groups =
      std::min(layout.panels, std::max<int64_t>(4 * pool_.size(), layout.bytes() * tiles / kTaskBytes));
  pool_.for_each(parts * groups, sharing * layout.bytes() * (rows + 8) / 128, [&](int64_t task, int thread) {
    const Range panels = split_evenly(layout.panels, groups, task % groups);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      kernels_.multiply_panel(job, panel, split_evenly(tiles, parts, task / groups), sums_.floats(thread));
    }
  });
}

}  // namespace lockstep::cpu
