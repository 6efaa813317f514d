#include "backend/cpu/cpu_ops.h"

#include <cmath>
#include <cstring>

#include "backend/cpu/packing.h"

namespace lockstep::cpu {
namespace {

int64_t max_gemm_rows(const Workload& workload) {
  return std::max(workload.limits.rows, workload.limits.outputs);
}

int64_t op_scratch_bytes(const Workload& workload) {
  const int64_t positions = workload.head_dim > 0 ? workload.limits.positions : 0;
  return 4 * std::max(kScanScratchFloats, attention_scratch_floats(workload.head_dim, positions));
}

int64_t wide_block(const ThreadPool& pool, int64_t channels) {
  return std::min<int64_t>(round_up(ceil_div(channels, 2 * pool.size()), kVectorPadding), 512);
}

// Calls body(channels, runs, thread). The runs are divided only if the blocks of channels are too few.
template <class Body>
void for_channel_blocks(ThreadPool& pool, const Step& step, int64_t channels, int64_t width, int64_t cycles,
                        const Body& body) {
  const int64_t blocks = ceil_div(channels, width);
  const int64_t parts = std::min(step.run_count, ceil_div(2 * pool.size(), blocks));
  pool.for_each(blocks * parts, cycles, [&](int64_t task, int thread) {
    const int64_t first = task / parts * width;
    body(Range{first, std::min(channels, first + width)}, split_evenly(step.run_count, parts, task % parts),
         thread);
  });
}

}  // namespace

int64_t CpuOps::workspace_bytes(const Kernels& kernels, const DeviceInfo& info, const Workload& workload) {
  return Gemm::workspace_bytes(kernels, info.host_threads, info.dtype, workload.gemms,
                               max_gemm_rows(workload)) +
         Router::workspace_bytes(workload) + ExpertMixer::workspace_bytes(kernels, info, workload) +
         info.host_threads * op_scratch_bytes(workload);
}

CpuOps::CpuOps(const Kernels& kernels, const DeviceInfo& info, const Workload& workload, ThreadPool& pool,
               Group* group, GemmTable& table)
    : kernels_(kernels),
      dtype_(info.dtype),
      cache_type_(dtype_of(info.kv_type)),
      pool_(pool),
      group_(group),
      table_(table),
      gemm_(kernels, pool, dtype_, workload.gemms, max_gemm_rows(workload)),
      router_(kernels, pool, workload),
      mixer_(kernels, pool, dtype_, workload),
      scratch_(pool.size(), op_scratch_bytes(workload)) {}

void CpuOps::embed(const Step& step, const EmbedArgs& args) {
  const PanelLayout layout = panel_layout(kernels_, dtype_, args.table.shape);
  pool_.for_ranges(step.rows, step.rows * args.out.cols * 8, [&](Range rows, int) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t index = step.tokens[row] - args.first_token;
      if (index >= 0 && index < args.table.shape.rows) {
        unpack_row(layout, args.table, index, floats(args.out, row));
      } else {
        std::fill_n(floats(args.out, row), args.out.cols, 0.0F);
      }
    }
  });
  sum_over_ranks(args.out.first_rows(step.rows));
}

void CpuOps::linear(const LinearArgs& args) {
  multiply(args, false);
  if (args.reduce) sum_over_ranks(args.out.first_rows(args.in.rows));
}

void CpuOps::add_norm(const Step& step, const AddNormArgs& args) {
  pool_.for_ranges(args.out.rows, args.out.rows * args.out.cols,
                   [&](Range rows, int) { kernels_.add_norm(step, args, rows); });
}

void CpuOps::attention(const Step& step, const AttentionArgs& args) {
  // Many tasks for each head, since a row's cost grows with its position; but each reads its sequences' keys
  // anew, so a short run stays whole.
  const int64_t query_tiles = step.rows * (args.heads / args.kv_heads) / kQueryTile;
  const int64_t parts = std::min(
      {step.rows, std::max(step.run_count, query_tiles / 4), ceil_div(8 * pool_.size(), args.kv_heads)});
  const int64_t tasks = args.kv_heads * parts;
  const auto store = [&](int64_t task, int) {
    kernels_.store_keys_and_values(step, args, cache_type_, task / parts,
                                   split_evenly(step.rows, parts, task % parts));
  };
  // A task reads what the other parts of its head store.
  if (parts > 1) pool_.for_each(tasks, step.rows * args.k.cols * 8, store);
  int64_t pairs = 0;
  for (const Run& run : std::span(step.runs, step.run_count)) {
    const int64_t middle = run.position + run.length / 2;
    pairs += run.length * (middle - first_visible(middle, args.window) + kPageTokens);
  }
  pool_.for_each(tasks, pairs * args.q.cols / 4, [&](int64_t task, int thread) {
    if (parts == 1) store(task, thread);
    kernels_.attend(step, args, cache_type_, task / parts,
                    split_evenly(step.rows, parts, parts - 1 - task % parts), scratch_.floats(thread));
  });
}

void CpuOps::causal_conv(const Step& step, const ConvArgs& args) {
  for_channel_blocks(
      pool_, step, args.in.cols, wide_block(pool_, args.in.cols), step.rows * args.in.cols * 4,
      [&](Range channels, Range runs, int) { kernels_.causal_conv(step, args, channels, runs); });
}

void CpuOps::selective_scan(const Step& step, const SelectiveScanArgs& args) {
  multiply({.in = args.dt_low, .weight = args.dt_weight, .bias = args.dt_bias, .out = args.out}, true);
  // Decoding is bound by memory, which wants long reads; prefill by arithmetic, which wants even loads.
  const int64_t width = step.rows == step.run_count ? wide_block(pool_, args.x.cols) : kVectorPadding;
  for_channel_blocks(pool_, step, args.x.cols, width, step.rows * args.x.cols * args.b.cols / 2,
                     [&](Range channels, Range runs, int thread) {
                       kernels_.selective_scan(step, args, channels, runs, scratch_.floats(thread));
                     });
}

void CpuOps::ssd_scan(const Step& step, const SsdScanArgs& args) {
  pool_.for_each(
      step.run_count * args.heads, step.rows * args.x.cols * args.state_size / 4,
      [&](int64_t task, int) { kernels_.ssd_scan(step.runs[task / args.heads], args, task % args.heads); });
}

void CpuOps::delta_scan(const Step& step, const DeltaScanArgs& args) {
  pool_.for_each(
      step.run_count * args.heads, step.rows * args.v.cols * args.key_dim / 4,
      [&](int64_t task, int) { kernels_.delta_scan(step.runs[task / args.heads], args, task % args.heads); });
}

void CpuOps::gate(const GateArgs& args) {
  pool_.for_ranges(args.x.rows, args.x.rows * args.x.cols,
                   [&](Range rows, int) { kernels_.gate(args, rows); });
}

void CpuOps::route(const RouteArgs& args) { router_.run(args); }

void CpuOps::mix_experts(const MixExpertsArgs& args) {
  mixer_.run(args);
  if (args.reduce) sum_over_ranks(args.out.first_rows(args.in.rows));
}

void CpuOps::group_norm(const GroupNormArgs& args) {
  const auto for_rows = [&](const auto& body) {
    pool_.for_ranges(args.x.rows, args.x.rows * args.x.cols / 2, [&](Range rows, int) {
      for (int64_t row = rows.begin; row < rows.end; ++row) body(floats(args.x, row), row);
    });
  };
  // Calls body(group, its columns) for each group that has some of this rank's.
  const auto for_groups = [&](const auto& body) {
    for (int64_t begin = 0; begin < args.x.cols;) {
      const int64_t group = (args.first_column + begin) / args.group_width;
      const int64_t end = std::min(args.x.cols, (group + 1) * args.group_width - args.first_column);
      body(group, Range{begin, end});
      begin = end;
    }
  };
  if (args.scope == GroupNormScope::Deferred) {
    return for_rows([&](float* x, int64_t row) {
      *floats(args.sums, row) = kernels_.sum_of_squares(x, args.x.cols);
      kernels_.rescale(x, args.x.cols, 1, args.weight);
    });
  }
  const bool shared = args.scope == GroupNormScope::AllRanks;
  if (shared) {
    for_rows([&](float* x, int64_t row) {
      std::fill_n(floats(args.sums, row), args.sums.cols, 0.0F);
      for_groups([&](int64_t group, Range cols) {
        floats(args.sums, row)[group] = kernels_.sum_of_squares(x + cols.begin, cols.size());
      });
    });
    sum_over_ranks(args.sums.first_rows(args.x.rows));
  }
  for_rows([&](float* x, int64_t row) {
    for_groups([&](int64_t group, Range cols) {
      const float sum =
          shared ? floats(args.sums, row)[group] : kernels_.sum_of_squares(x + cols.begin, cols.size());
      kernels_.rescale(x + cols.begin, cols.size(),
                       1 / std::sqrt(sum / static_cast<float>(args.group_width) + args.epsilon),
                       args.weight == nullptr ? nullptr : args.weight + cols.begin);
    });
  });
}

void CpuOps::gather_rows(const Step& step, const GatherArgs& args) {
  for (int64_t i = 0; i < step.outputs; ++i) {
    std::memmove(args.out.row(i), args.in.row(step.output_rows[i]), args.in.cols * size_of(args.in.dtype));
  }
}

void CpuOps::multiply(const LinearArgs& args, bool softplus) {
  if (args.in.rows == 0) return;
  const GemmKey key = {row_bucket(args.in.rows), args.weight.shape};
  const std::string* choice = table_.find(key);
  const GemmPlan* plan = choice == nullptr ? nullptr : find_gemm_plan(*choice);
  if (choice != nullptr && plan == nullptr) table_.reject(key);
  gemm_.run(args, plan == nullptr ? gemm_plans().front() : *plan, softplus);
}

void CpuOps::sum_over_ranks(const Matrix& matrix) {
  if (group_ != nullptr && matrix.rows > 0)
    group_->all_reduce_sum(floats(matrix, 0), matrix.rows * matrix.stride);
}

}  // namespace lockstep::cpu
