#include "backend/cuda/kernels/experts.h"

#include "backend/cuda/kernels/expert_gemm.h"
#include "backend/cuda/kernels/gemv.h"

namespace lockstep::cuda {
namespace {

static_assert(kFp32ExpertSlots == kFp32Tokens && kNarrowExpertSlots == kTileTokens);

// Each expert brings blocks of its own, so a block needs fewer warps than the GEMV's to keep memory busy.
constexpr int kMaxWarps = 8;

// Shared memory holds the slots' pairs, and then the GEMV's sums.
constexpr int kPairBytes = kWideExpertSlots * sizeof(int);

__device__ __forceinline__ void finish_slot(const ExpertProduct& p, int expert, int pair, int row,
                                            float2 sums) {
  if (pair != kNoPair) finish_pair(epilogue_of(p, expert), p.weights.rows, pair, row, sums);
}

template <class T, Quantization kFormat, bool kGrouped, int kRowTiles, int kSlots>
__global__ void __launch_bounds__(kMaxWarps* kWarp, kRowTiles == 1 && !kGrouped ? 3 : 2)
    streaming_kernel(const ExpertProduct p) {
  constexpr int kTokenTiles = kSlots / kTileTokens;
  await_inputs();
  int* pairs = reinterpret_cast<int*>(dynamic_shared());
  const ExpertTile tile = find_tile<kSlots>(p.tiled, pairs);
  if (tile.slots == 0) return;
  const int cols = static_cast<int>(p.in.cols);
  const T* inputs[kTokenTiles];
#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t) inputs[t] = inputs_of<T>(p, pairs[t * kTileTokens + lane_id() / 4]);
  stream_rows<T, kFormat, kGrouped, kRowTiles, kTokenTiles, true>(
      weights_of(p, tile.expert), static_cast<int>(blockIdx.y) * kRowTiles * kTileRows, tile.slots,
      dynamic_shared() + kPairBytes,
      [&](int t, int col) {
        return inputs[t] == nullptr || col >= cols ? uint4{}
                                                   : *reinterpret_cast<const uint4*>(inputs[t] + col);
      },
      [&](int slot, int row, float2 sums) { finish_slot(p, tile.expert, pairs[slot], row, sums); });
}

__global__ void __launch_bounds__(kFp32Threads) fp32_kernel(const ExpertProduct p) {
  await_inputs();
  int* pairs = reinterpret_cast<int*>(dynamic_shared());
  const ExpertTile tile = find_tile<kFp32ExpertSlots>(p.tiled, pairs);
  if (tile.slots == 0) return;
  const float* inputs[kFp32ExpertSlots];
#pragma unroll
  for (int slot = 0; slot < kFp32ExpertSlots; ++slot) inputs[slot] = inputs_of<float>(p, pairs[slot]);
  stream_rows_in_fp32(
      weights_of(p, tile.expert), static_cast<int>(blockIdx.y), p.in.cols, tile.slots,
      [&](int slot, int col) {
        return inputs[slot] == nullptr ? Floats{} : load8(inputs[slot] + col, kVector);
      },
      [&](int slot, int row, float2 sums) { finish_slot(p, tile.expert, pairs[slot], row, sums); });
}

template <class T, Quantization kFormat, bool kGrouped>
void launch_on_tensor_cores(const Queue& queue, const ExpertProduct& p) {
  const int slots = p.tiled.tile_slots;
  if (slots == kTiledExpertSlots) {
    return launch(queue, "the experts' tiled product",
                  expert_grid(p.tiled, ceil_div(p.weights.rows, expert_gemm::kRows), expert_gemm::kThreads,
                              sizeof(expert_gemm::Shared)),
                  expert_gemm::tiled_product_kernel<T, kFormat, kGrouped>, p);
  }
  const bool narrow = slots == kNarrowExpertSlots;
  const int64_t warps = gemv_warps(p.weights, kMaxWarps);
  launch(queue, "the experts' GEMV",
         expert_grid(p.tiled, ceil_div(p.weights.rows, narrow ? kTileRows : 2 * kTileRows), warps * kWarp,
                     kPairBytes + gemv_shared_bytes(warps, slots)),
         narrow ? streaming_kernel<T, kFormat, kGrouped, 1, kNarrowExpertSlots>
                : streaming_kernel<T, kFormat, kGrouped, 2, kWideExpertSlots>,
         p);
}

}  // namespace

void multiply_by_experts(const Queue& queue, const ExpertProduct& product) {
  if (product.in.dtype == DType::F32) {
    return launch(queue, "the experts' fp32 GEMV",
                  expert_grid(product.tiled, fp32_blocks(product.weights), kFp32Threads, kPairBytes),
                  fp32_kernel, product);
  }
  with_operand_types(product.in.dtype, product.weights.format,
                     [&]<class T, Quantization kFormat, bool kGrouped>() {
                       launch_on_tensor_cores<T, kFormat, kGrouped>(queue, product);
                     });
}

}  // namespace lockstep::cuda
