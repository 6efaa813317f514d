#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/choice.h"
#include "backend/gemm_table.h"
#include "backend/group.h"
#include "backend/ops.h"
#include "backend/variants.h"

namespace lockstep {

enum class KvType { F32, F16, BF16, Fp8 };

constexpr KvType kv_type_of(DType dtype) {
  return dtype == DType::F32 ? KvType::F32 : dtype == DType::F16 ? KvType::F16 : KvType::BF16;
}
// For any type but Fp8.
constexpr DType dtype_of(KvType type) {
  return type == KvType::F32 ? DType::F32 : type == KvType::F16 ? DType::F16 : DType::BF16;
}

struct BackendOptions {
  // Unset: bf16 for a model stored as that, if the device has it; otherwise fp16.
  std::optional<DType> dtype;
  DType stored_dtype = DType::F32;
  std::optional<KvType> kv_type;  // Unset: what suits dtype and stored_dtype.
  int local_rank = 0;             // Among the ranks on this host.
  int threads = 1;
  bool deterministic = false;
};

// What a back end must know of a model to size its own buffers, on this rank.
struct Workload {
  StepLimits limits;
  int64_t vocab = 0;               // Over all ranks.
  std::vector<MatrixShape> gemms;  // Every shape that linear() and channel_scan() will be given.
  int64_t heads = 0;               // Of attention; 0 without.
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
};

enum class Memory {
  Weights,
  Scratch,
  Collective,  // Summed over ranks. Every rank makes these allocations in the same order and sizes.
  Cache,       // Large and filled gradually; the CPU commits it only as it is touched.
};

// Owns device memory: 256-byte aligned, with arbitrary contents. It must not outlive its back end.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Consecutive rows of a weight matrix, dense, in host memory. For Int8 and Int4, `values` and `scales` are
// as core/quantize.h says; otherwise `values` holds the back end's dtype().
struct HostRows {
  int64_t first_row = 0;  // A multiple of kPackRows, as is `rows` unless they end the matrix.
  int64_t rows = 0;
  const void* values = nullptr;
  const uint16_t* scales = nullptr;
};
inline constexpr int64_t kPackRows = 256;

struct Ceilings {
  double read_bytes_per_s = 0;
  double matmul_flops = 0;  // In dtype().
};

// One device of one rank. Failures, and settings that it cannot honour, throw an Error.
class Backend : public Ops {
 public:
  // For people: "NVIDIA H100 80GB HBM3 (GPU 0, sm_90)", "AMD EPYC (avx512-bf16, 2 threads)".
  virtual std::string description() const = 0;
  // What a tuning entry is valid for: the hardware and library versions. Has no white space.
  virtual std::string tuning_identity() const = 0;
  virtual bool is_gpu() const = 0;
  virtual DType dtype() const = 0;             // Of weights.
  virtual DType activation_dtype() const = 0;  // dtype() on a GPU; fp32 on the CPU.
  virtual KvType kv_type() const = 0;
  // Equal on ranks that draw on one pool of memory, and on no others: a GPU's UUID, or the host's name.
  virtual std::string memory_pool() const = 0;
  virtual int64_t free_bytes() const = 0;  // Of that pool.

  // Sizes. They take no memory and talk to no rank, so a plan can ask about layouts other than this run's.
  virtual int64_t packed_bytes(const MatrixShape& shape) const = 0;
  virtual int64_t page_bytes(int64_t kv_heads,
                             int64_t head_dim) const = 0;  // One layer's; a multiple of 256.
  virtual int64_t workspace_bytes(const Workload& workload) const = 0;

  // Start-up, in this order. Making a back end involves no other rank; join() is the first call that does.
  virtual void join(Group& group) = 0;
  virtual void prepare(const Workload& workload) = 0;  // Takes about workspace_bytes().

  virtual Buffer allocate(int64_t bytes, Memory use) = 0;
  // Host memory may be reused as soon as these return; download() waits for all earlier work.
  virtual void upload(void* device, const void* host, int64_t bytes) = 0;
  virtual void download(void* host, const void* device, int64_t bytes) = 0;
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void pack(const PackedMatrix& matrix, const HostRows& rows) = 0;
  // For benchmarks: weights spread evenly over about [-bound, bound].
  virtual void fill_random(const PackedMatrix& matrix, uint64_t seed, float bound) = 0;

  // Runs one step. Ops are called only from within `forward`. If `replayable`, forward's calls depend only on
  // the Step's counts and are the same for every replayable batch, so a recording may run in its place.
  virtual void run(const Batch& batch, bool replayable, const std::function<void(const Step&)>& forward) = 0;
  // Starts choosing from fp32 `logits`, which hold this rank's columns, split_evenly(vocab, ranks, rank), and
  // are left unchanged. At most two calls may await collect(), which returns the older's, on every rank.
  virtual void choose(const Matrix& logits, const Choices& choices) = 0;
  virtual void collect(Chosen& chosen) = 0;
  virtual void synchronize() = 0;

  // Tuning and benchmarks. These take their own memory, and need neither join() nor prepare().
  // Times each candidate whose result is right; the first is what runs without a profile.
  virtual std::vector<GemmTiming> time_gemm(const GemmKey& key) = 0;
  virtual Ceilings measure_ceilings() = 0;
  // Filled before the first step.
  GemmTable& gemm_table() { return gemm_table_; }
  // Filled before join(). The CPU has none.
  Variants& variants() { return variants_; }

 private:
  GemmTable gemm_table_;
  Variants variants_;
};

}  // namespace lockstep
