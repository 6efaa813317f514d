#include "backend/cpu/cpu_backend.h"

#include <cstdlib>
#include <cstring>

#include "backend/cpu/cpu_ops.h"
#include "backend/cpu/measure.h"
#include "backend/cpu/packing.h"
#include "backend/cpu/processor.h"
#include "backend/cpu/sampler.h"
#include "core/error.h"
#include "core/host.h"
#include "core/resource_limits.h"

namespace lockstep {
namespace cpu {
namespace {

// 16-bit weights halve the time of a decode step. Only what is stored as bf16 runs as bf16, since rounding to
// its 8 bits changes most greedy texts.
DType weight_type(const BackendOptions& options) {
  return options.dtype.value_or(options.native_dtype == DType::BF16 ? DType::BF16 : DType::F16);
}

DType cache_type(const BackendOptions& options, DType dtype) {
  // A bf16 cache saves no time over fp16 and has 3 bits fewer, but a model stored as bf16 may need its range.
  if (!options.kv_type)
    return dtype == DType::BF16 && options.native_dtype != DType::BF16 ? DType::F16 : dtype;
  if (options.kv_type == KvType::Fp8)
    fail("an fp8 cache needs a GPU; on the CPU, --kv-dtype takes fp32, fp16 or bf16");
  return dtype_of(*options.kv_type);
}

DeviceInfo describe(const BackendOptions& options, const Kernels& kernels) {
  const DType dtype = weight_type(options);
  return {.name = "cpu",
          .description = fmt::format("{} ({}, {} thread{})", processor_name(), kernels.name, options.threads,
                                     options.threads == 1 ? "" : "s"),
          .capabilities = kCpuCapabilities,
          .dtype = dtype,
          .activation_dtype = DType::F32,
          .kv_type = kv_type_of(cache_type(options, dtype)),
          .batch_invariant = true,
          .host_threads = options.threads};
}

// What the back end's parts share.
struct Context {
  const Kernels& kernels;
  DeviceInfo info;
  ThreadPool pool{info.host_threads};
  // Made by Backend::prepare().
  std::optional<CpuOps> ops;
  std::optional<CpuSampler> sampler;
};

class CpuMemory final : public DeviceMemory {
 public:
  explicit CpuMemory(Context& context) : context_(context) {}

  std::string pool() const override { return host_name(); }
  int64_t free_bytes() const override { return available_host_bytes(); }
  int64_t packed_bytes(const MatrixShape& shape) const override { return layout_of(shape).bytes(); }
  int64_t page_bytes(int64_t kv_heads, int64_t head_dim) const override {
    return kv_heads * head_page_bytes(head_dim, dtype_of(context_.info.kv_type));
  }

  Buffer allocate(int64_t bytes, Memory) override { return allocate_host(bytes); }
  void upload(void* device, const void* host, int64_t bytes) override { copy(device, host, bytes); }
  void download(void* host, const void* device, int64_t bytes) override { copy(host, device, bytes); }
  void copy(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) std::memmove(to, from, bytes);
  }
  void pack(const PackedMatrix& matrix, const HostRows& rows) override {
    pack_rows(context_.pool, layout_of(matrix.shape), matrix, rows);
  }
  void fill_random(const PackedMatrix& matrix, uint64_t seed, float bound) override {
    fill_panels(context_.pool, layout_of(matrix.shape), matrix.data, seed, bound);
  }

 private:
  PanelLayout layout_of(const MatrixShape& shape) const {
    return panel_layout(context_.kernels, context_.info.dtype, shape);
  }

  Context& context_;
};

class CpuTuner final : public Tuner {
 public:
  explicit CpuTuner(Context& context) : context_(context) {}

  std::string identity() const override {
    return fmt::format("{}/{}/{}-threads", processor_identity(), context_.kernels.tuning_name,
                       context_.pool.size());
  }
  std::vector<GemmTiming> time_gemm(const GemmKey& key) override {
    return time_gemm_plans(context_.kernels, context_.pool, context_.info.dtype, key);
  }
  Ceilings measure_ceilings() override {
    return cpu::measure_ceilings(context_.kernels, context_.pool, context_.info.dtype);
  }

 private:
  Context& context_;
};

class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(Context& context) : context_(context) {}

  void reserve(int64_t rows) {
    tokens_.reserve(rows);
    row_runs_.reserve(rows);
  }

  void run(const Batch& batch, bool, const std::function<void(const Step&)>& forward) override {
    context_.ops->begin_step();
    tokens_.clear();
    for (const int32_t token : batch.tokens)
      tokens_.push_back(token >= 0 ? token : context_.sampler->latest_token(-1 - token));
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
  void synchronize() override {}

 private:
  Context& context_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> row_runs_;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const BackendOptions& options, const Kernels& kernels)
      : context_{kernels, describe(options, kernels)} {}

  const DeviceInfo& info() const override { return context_.info; }
  const DeviceMemory& memory() const override { return memory_; }
  DeviceMemory& memory() override { return memory_; }
  Tuner& tuner() override { return tuner_; }
  Executor& executor() override { return executor_; }
  Ops& ops() override { return context_.ops.value(); }
  Sampler& sampler() override { return context_.sampler.value(); }

  void join(Group& group) override { group_ = group.size() > 1 ? &group : nullptr; }
  void prepare(const Workload& workload) override {
    context_.ops.emplace(context_.kernels, info(), workload, context_.pool, group_, tuner_.gemm_table());
    context_.sampler.emplace(context_.kernels, context_.pool, group_, workload);
    executor_.reserve(workload.limits.rows);
  }
  int64_t workspace_bytes(const Workload& workload) const override {
    return CpuOps::workspace_bytes(context_.kernels, info(), workload) +
           CpuSampler::workspace_bytes(info().host_threads, group_ == nullptr ? 1 : group_->size(),
                                       workload) +
           8 * workload.limits.rows;
  }

 private:
  Context context_;
  Group* group_ = nullptr;  // Null on one rank.
  CpuMemory memory_{context_};
  CpuTuner tuner_{context_};
  CpuExecutor executor_{context_};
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
