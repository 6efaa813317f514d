#pragma once

#include <string>

#include "core/dtype.h"

namespace lockstep {

enum class KvType { F32, F16, BF16, Fp8 };

constexpr KvType kv_type_of(DType dtype) {
  return dtype == DType::F32 ? KvType::F32 : dtype == DType::F16 ? KvType::F16 : KvType::BF16;
}
// For any type but Fp8.
constexpr DType dtype_of(KvType type) {
  return type == KvType::F32 ? DType::F32 : type == KvType::F16 ? DType::F16 : DType::BF16;
}

// What a kind of device can do. The engine decides by these, and never by which kind it is.
struct Capabilities {
  bool runs_ahead = false;     // It works by itself, so the host is free to prepare the next step meanwhile.
  bool replays_steps = false;  // It records a decode step of each size, which makes the first ones slow.
  bool has_variants = false;   // It has fast paths that must pass the check in engine/gpu_check.
  bool own_memory = false;     // Its memory is not the host's, and is all taken when it is allocated.
  bool rounds_to_fp8 = false;  // It can make kFp8ByRow from unquantized weights.
  // The sequences and tokens that a step needs to keep it busy.
  int64_t full_batch = 0;
  int64_t full_step_tokens = 0;
  // Rough figures for weighing guessed tokens: the arithmetic that it does while it reads a byte, and the
  // bytes that it could read while the host launches a layer's kernels one by one.
  double flops_per_byte = 1;
  double bytes_per_launched_layer = 0;
};
inline constexpr Capabilities kCpuCapabilities{
    .full_batch = 64, .full_step_tokens = 512, .flops_per_byte = 10};
inline constexpr Capabilities kCudaCapabilities{.runs_ahead = true,
                                                .replays_steps = true,
                                                .has_variants = true,
                                                .own_memory = true,
                                                .rounds_to_fp8 = true,
                                                .full_batch = 768,
                                                .full_step_tokens = 4096,
                                                .flops_per_byte = 100,
                                                .bytes_per_launched_layer = 1e8};

struct DeviceInfo {
  std::string name;  // As --device has it.
  // For people: "NVIDIA H100 80GB HBM3 (GPU 0, sm_90)", "AMD EPYC (avx512-bf16, 2 threads)".
  std::string description;
  Capabilities capabilities;
  DType dtype = DType::F32;  // Of weights.
  DType activation_dtype = DType::F32;
  KvType kv_type = KvType::F32;
  bool batch_invariant = false;  // A row's result has the same bits in any batch.
  int host_threads = 0;          // Those that compute; 0 if the work is not the host's.
};

}  // namespace lockstep
