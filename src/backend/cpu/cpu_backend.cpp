#include "backend/cpu/cpu_backend.h"

#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "backend/cpu/chooser.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/measure.h"
#include "backend/cpu/packing.h"
#include "backend/cpu/processor.h"
#include "core/error.h"
#include "core/host.h"
#include "core/resource_limits.h"

namespace lockstep {
namespace cpu {
namespace {

// 16-bit weights halve the time of a decode step. Only what is stored as bf16 runs as bf16, since rounding to
// its 8 bits changes most greedy texts.
DType weight_type(const BackendOptions& options) {
  return options.dtype.value_or(options.stored_dtype == DType::BF16 ? DType::BF16 : DType::F16);
}

DType cache_type(const BackendOptions& options, DType dtype) {
  // A bf16 cache saves no time over fp16 and has 3 bits fewer, but a model stored as bf16 may need its range.
  if (!options.kv_type)
    return dtype == DType::BF16 && options.stored_dtype != DType::BF16 ? DType::F16 : dtype;
  if (options.kv_type == KvType::Fp8)
    fail("an fp8 cache needs a GPU; on the CPU, --kv-dtype takes fp32, fp16 or bf16");
  return dtype_of(*options.kv_type);
}

int64_t op_scratch_bytes(const Workload& workload) {
  const int64_t positions = workload.heads > 0 ? workload.limits.positions : 0;
  return 4 * std::max(kScanScratchFloats, attention_scratch_floats(workload.head_dim, positions));
}

// Cuts ops into tasks for the kernels. Every call has finished its work when it returns.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const BackendOptions& options, const Kernels& kernels)
      : kernels_(kernels),
        dtype_(weight_type(options)),
        cache_type_(cache_type(options, dtype_)),
        pool_(options.threads) {}

  std::string description() const override {
    return fmt::format("{} ({}, {} thread{})", processor_name(), kernels_.name, pool_.size(),
                       pool_.size() == 1 ? "" : "s");
  }
  std::string tuning_identity() const override {
    return fmt::format("{}/{}/{}-threads", processor_identity(), kernels_.name, pool_.size());
  }
  bool is_gpu() const override { return false; }
  DType dtype() const override { return dtype_; }
  DType activation_dtype() const override { return DType::F32; }
  KvType kv_type() const override { return kv_type_of(cache_type_); }
  std::string memory_pool() const override { return host_name(); }
  int64_t free_bytes() const override { return available_host_bytes(); }

  int64_t packed_bytes(const MatrixShape& shape) const override { return layout_of(shape).bytes(); }
  int64_t page_bytes(int64_t kv_heads, int64_t head_dim) const override {
    return kv_heads * head_page_bytes(head_dim, cache_type_);
  }
  int64_t workspace_bytes(const Workload& workload) const override {
    return Gemm::workspace_bytes(kernels_, pool_.size(), dtype_, workload.gemms, max_gemm_rows(workload)) +
           Chooser::workspace_bytes(pool_.size(), group_ == nullptr ? 1 : group_->size(), workload) +
           pool_.size() * op_scratch_bytes(workload) + 8 * workload.limits.rows;
  }

  void join(Group& group) override { group_ = group.size() > 1 ? &group : nullptr; }
  void prepare(const Workload& workload) override {
    gemm_.emplace(kernels_, pool_, dtype_, workload.gemms, max_gemm_rows(workload));
    chooser_.emplace(kernels_, pool_, group_, workload);
    scratch_ = ThreadScratch(pool_.size(), op_scratch_bytes(workload));
    tokens_.reserve(workload.limits.rows);
    row_runs_.reserve(workload.limits.rows);
    for (Chosen& chosen : chosen_) chosen.results.reserve(workload.limits.choices);
  }

  Buffer allocate(int64_t bytes, Memory) override { return allocate_host(bytes); }
  void upload(void* device, const void* host, int64_t bytes) override { copy(device, host, bytes); }
  void download(void* host, const void* device, int64_t bytes) override { copy(host, device, bytes); }
  void copy(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) std::memmove(to, from, bytes);
  }
  void pack(const PackedMatrix& matrix, const HostRows& rows) override {
    pack_rows(pool_, layout_of(matrix.shape), matrix, rows);
  }
  void fill_random(const PackedMatrix& matrix, uint64_t seed, float bound) override {
    fill_panels(pool_, layout_of(matrix.shape), matrix.data, seed, bound);
  }

  void run(const Batch& batch, bool, const std::function<void(const Step&)>& forward) override {
    const std::vector<Candidate>& latest = chosen_[(started_ + 1) % 2].results;
    gemm_->begin_step();
    tokens_.clear();
    for (const int32_t token : batch.tokens) {
      tokens_.push_back(token >= 0 ? token : std::max(0, latest.at(-1 - token).token));
    }
    row_runs_.clear();
    for (size_t index = 0; index < batch.runs.size(); ++index) {
      row_runs_.insert(row_runs_.end(), batch.runs[index].length, static_cast<int32_t>(index));
    }
    forward({.rows = std::ssize(tokens_),
             .run_count = std::ssize(batch.runs),
             .outputs = std::ssize(batch.output_rows),
             .tokens = tokens_.data(),
             .row_runs = row_runs_.data(),
             .runs = batch.runs.data(),
             .pages = batch.pages.data(),
             .output_rows = batch.output_rows.data()});
  }
  void choose(const Matrix& logits, const Choices& choices) override {
    if (started_ - collected_ == 2) fail("internal error: two choices already await collection");
    chooser_->choose(logits, choices, chosen_[started_++ % 2]);
  }
  void collect(Chosen& chosen) override {
    if (started_ == collected_) fail("internal error: no choice awaits collection");
    chosen = chosen_[collected_++ % 2];
  }
  void synchronize() override {}

  std::vector<GemmTiming> time_gemm(const GemmKey& key) override {
    return time_gemm_plans(kernels_, pool_, dtype_, key);
  }
  Ceilings measure_ceilings() override { return cpu::measure_ceilings(kernels_, pool_, dtype_); }

  void embed(const Step& step, const EmbedArgs& args) override {
    const PanelLayout layout = layout_of(args.table.shape);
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

  void linear(const LinearArgs& args) override {
    multiply(args, false);
    if (args.reduce) sum_over_ranks(args.out.first_rows(args.in.rows));
  }

  void add_norm(const Step& step, const AddNormArgs& args) override {
    pool_.for_ranges(args.out.rows, args.out.rows * args.out.cols,
                     [&](Range rows, int) { kernels_.add_norm(step, args, rows); });
  }

  void attention(const Step& step, const AttentionArgs& args) override {
    // Many tasks for each head, since a row's cost grows with its position.
    const int64_t parts = std::min(step.rows, ceil_div(8 * pool_.size(), args.kv_heads));
    const int64_t tasks = args.kv_heads * parts;
    pool_.for_each(tasks, step.rows * args.k.cols * 8, [&](int64_t task, int) {
      kernels_.store_keys_and_values(step, args, cache_type_, task / parts,
                                     split_evenly(step.rows, parts, task % parts));
    });
    int64_t pairs = 0;
    for (const Run& run : std::span(step.runs, step.run_count)) {
      pairs += int64_t{run.length} * (run.position + run.length / 2 + kPageTokens);
    }
    pool_.for_each(tasks, pairs * args.q.cols / 4, [&](int64_t task, int thread) {
      kernels_.attend(step, args, cache_type_, task / parts,
                      split_evenly(step.rows, parts, parts - 1 - task % parts), scratch_.floats(thread));
    });
  }

  void causal_conv(const Step& step, const ConvArgs& args) override {
    for_channel_blocks(
        step, args.in.cols, wide_block(args.in.cols), step.rows * args.in.cols * 4,
        [&](Range channels, Range runs, int) { kernels_.causal_conv(step, args, channels, runs); });
  }

  void channel_scan(const Step& step, const ChannelScanArgs& args) override {
    multiply({.in = args.dt_low, .weight = args.dt_weight, .bias = args.dt_bias, .out = args.out}, true);
    // Decoding is bound by memory, which wants long reads; prefill by arithmetic, which wants even loads.
    const int64_t width = step.rows == step.run_count ? wide_block(args.x.cols) : kVectorPadding;
    for_channel_blocks(step, args.x.cols, width, step.rows * args.x.cols * args.b.cols / 2,
                       [&](Range channels, Range runs, int thread) {
                         kernels_.channel_scan(step, args, channels, runs, scratch_.floats(thread));
                       });
  }

  void head_scan(const Step& step, const HeadScanArgs& args) override {
    pool_.for_each(step.run_count * args.heads, step.rows * args.x.cols * args.state_size / 4,
                   [&](int64_t task, int) {
                     kernels_.head_scan(step.runs[task / args.heads], args, task % args.heads);
                   });
  }

  void group_norm(const GroupNormArgs& args) override {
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

  void gather_rows(const Step& step, const GatherArgs& args) override {
    for (int64_t i = 0; i < step.outputs; ++i) {
      copy(args.out.row(i), args.in.row(step.output_rows[i]), args.in.cols * size_of(args.in.dtype));
    }
  }

 private:
  static int64_t max_gemm_rows(const Workload& workload) {
    return std::max(workload.limits.rows, workload.limits.outputs);
  }

  PanelLayout layout_of(const MatrixShape& shape) const { return panel_layout(kernels_, dtype_, shape); }

  void multiply(const LinearArgs& args, bool softplus) {
    if (args.in.rows == 0) return;
    const GemmKey key = {row_bucket(args.in.rows), args.weight.shape};
    const std::string* choice = gemm_table().find(key);
    const GemmPlan* plan = choice == nullptr ? nullptr : find_gemm_plan(*choice);
    if (choice != nullptr && plan == nullptr) gemm_table().reject(key);
    gemm_->run(args, plan == nullptr ? gemm_plans().front() : *plan, softplus);
  }

  void sum_over_ranks(const Matrix& matrix) {
    if (group_ != nullptr && matrix.rows > 0)
      group_->all_reduce_sum(floats(matrix, 0), matrix.rows * matrix.stride);
  }

  int64_t wide_block(int64_t channels) const {
    return std::min<int64_t>(round_up(ceil_div(channels, 2 * pool_.size()), kVectorPadding), 512);
  }

  // Calls body(channels, runs, thread). The runs are divided only if the blocks of channels are too few.
  template <class Body>
  void for_channel_blocks(const Step& step, int64_t channels, int64_t width, int64_t cycles,
                          const Body& body) {
    const int64_t blocks = ceil_div(channels, width);
    const int64_t parts = std::min(step.run_count, ceil_div(2 * pool_.size(), blocks));
    pool_.for_each(blocks * parts, cycles, [&](int64_t task, int thread) {
      const int64_t first = task / parts * width;
      body(Range{first, std::min(channels, first + width)}, split_evenly(step.run_count, parts, task % parts),
           thread);
    });
  }

  const Kernels& kernels_;
  DType dtype_;
  DType cache_type_;
  ThreadPool pool_;
  Group* group_ = nullptr;  // Null on one rank.
  std::optional<Gemm> gemm_;
  std::optional<Chooser> chooser_;
  ThreadScratch scratch_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> row_runs_;
  std::array<Chosen, 2> chosen_;  // Call n of choose() fills chosen_[n % 2].
  int64_t started_ = 0;
  int64_t collected_ = 0;
};

}  // namespace
}  // namespace cpu

std::vector<std::string> cpu_paths() {
  std::vector<std::string> names;
  for (const cpu::Kernels* kernels : cpu::usable_kernels()) names.emplace_back(kernels->name);
  return names;
}

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options, const std::string& path) {
  if (options.threads < 1) fail("the CPU back end needs at least 1 thread; found {}", options.threads);
  const char* from_environment = std::getenv("LOCKSTEP_CPU_PATH");
  const std::string wanted = path.empty() && from_environment != nullptr ? from_environment : path;
  std::string names;
  for (const cpu::Kernels* kernels : cpu::usable_kernels()) {
    if (wanted.empty() || wanted == kernels->name)
      return std::make_unique<cpu::CpuBackend>(options, *kernels);
    names += (names.empty() ? "" : ", ") + std::string(kernels->name);
  }
  fail("{} is \"{}\"; expected one that this processor can run: {}",
       path.empty() ? "LOCKSTEP_CPU_PATH" : "the CPU path", excerpt(wanted), names);
}

}  // namespace lockstep
