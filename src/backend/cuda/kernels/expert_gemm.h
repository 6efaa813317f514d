#pragma once

#include "backend/cuda/kernels/epilogue.h"
#include "backend/cuda/kernels/expert_block.h"
#include "backend/cuda/kernels/tiles.h"
#include "backend/cuda/kernels/weight_loads.h"

// The experts' product for many rows, which is bound by arithmetic. A block multiplies 128 pairs by 128
// weight rows. It takes 64 columns at a time from shared memory, while the next 64 are on their way there.
// Quantized weights are widened on that way, so once for all of a tile's pairs.
namespace lockstep::cuda::expert_gemm {

inline constexpr int kSlots = kTiledExpertSlots;
inline constexpr int kRows = 128;
inline constexpr int kDepth = 64;
inline constexpr int kThreads = 256;

// Each of 2 x 4 warps has 32 weight rows and every other 16 slots, so that all share the work of a short
// tile.
inline constexpr int kWarpRows = 32;
inline constexpr int kWarpsAcross = kRows / kWarpRows;
inline constexpr int kSlotStep = 16 * kThreads / kWarp / kWarpsAcross;
inline constexpr int kWarpSlotTiles = kSlots / kSlotStep;
using Sums = float[kWarpSlotTiles][kWarpRows / 8][4];

// A thread copies one vector of every kCopyStep-th row.
inline constexpr int kRowVectors = kDepth / kVector;
inline constexpr int kCopyStep = kThreads / kRowVectors;

struct Stage {
  Tile<kSlots, kDepth> inputs;
  Tile<kRows, kDepth> weights;
};

// 73 KB, so two blocks fit on an A100's multiprocessor.
struct Shared {
  union {
    Stage stages[2];
    float sums[kSlots][kRows + kVector];
  };
  int pairs[kSlots];
};

// A thread's share of bringing a stage's weights. Rows past the matrix's end repeat its last, and columns
// past its padded end are never multiplied. For quantized weights that share is one chunk, which waits in
// registers between the calls.
template <class T, Quantization kFormat, bool kGrouped>
class WeightFeed {
 public:
  __device__ __forceinline__ WeightFeed(const Weights& w, int first_row) : w_(w), first_row_(first_row) {}

  __device__ __forceinline__ void start(Stage& stage, int first_col) {
    if constexpr (kFormat == Quantization::None) {
      const int col = thread_id() % kRowVectors * kVector;
      const bool valid = first_col + col < w_.padded_cols;
#pragma unroll
      for (int i = 0; i < kRows / kCopyStep; ++i) {
        const int row = i * kCopyStep + thread_id() / kRowVectors;
        const std::byte* from = w_.values + matrix_row(row) * w_.row_bytes;
        ptx::cp_async(&stage.weights.at[row][col], from + (valid ? (first_col + col) * 2 : 0), valid);
      }
    } else {
      const int row = matrix_row(chunk_row());
      const int col = first_col + chunk_col();
      if (col >= w_.padded_cols) return;
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        bits_[i] = ptx::load_streaming(w_.values + row * w_.row_bytes + (col / kPerLoad + i) * 16);
      if constexpr (kGrouped) header_ = fetch_header(w_, row, col);
    }
  }

  __device__ __forceinline__ void finish(Stage& stage, int first_col) {
    if constexpr (kFormat != Quantization::None) {
      if (first_col + chunk_col() >= w_.padded_cols) return;
      const GroupFactors factors = widen_header<kFormat>(header_, w_.format.scale_type);
      constexpr int kParts = kPerLoad / kVector;
#pragma unroll
      for (int part = 0; part < kLoads * kParts; ++part) {
        stage.weights.vector(chunk_row(), chunk_col() + part * kVector) =
            operand<T, kFormat, kGrouped>(bits_[part / kParts], part % kParts, factors);
      }
    }
  }

 private:
  static constexpr int kPerLoad = weights_per_load(kFormat);
  static constexpr int kLoads = kChunkCols / kPerLoad;
  static constexpr int kRowChunks = kDepth / kChunkCols;
  static_assert(kRows * kRowChunks == kThreads);

  __device__ __forceinline__ static int chunk_row() { return thread_id() / kRowChunks; }
  __device__ __forceinline__ static int chunk_col() {
    return thread_id() % kRowChunks * static_cast<int>(kChunkCols);
  }
  __device__ __forceinline__ int matrix_row(int row) const {
    return min(first_row_ + row, w_.padded_rows - 1);
  }

  const Weights& w_;
  int first_row_;
  uint4 bits_[kLoads] = {};
  GroupHeader header_;
};

__device__ __forceinline__ int warp_first_slot() { return warp_id() / kWarpsAcross * 16; }
__device__ __forceinline__ int warp_first_row() { return warp_id() % kWarpsAcross * kWarpRows; }

// With kWhole the bounds are known to be the stage's own, and loads can be moved ahead of products.
template <class T, bool kWhole>
__device__ __forceinline__ void multiply_stage(const Stage& stage, int slots, int cols, Sums& sums) {
  // Each load of 16 weight rows gives two operands b, which then serve all of the warp's slots.
  const int b_row = warp_first_row() + lane_id() % 8 + lane_id() / 16 * 8;
  const int b_col = lane_id() / 8 % 2 * 8;
#pragma unroll
  for (int col = 0; col < kDepth; col += 16) {
    if (!kWhole && col >= cols) break;
    uint32_t b[kWarpRows / 16][4];
#pragma unroll
    for (int n = 0; n < kWarpRows / 16; ++n)
      ptx::ldmatrix(b[n], &stage.weights.at[b_row + n * 16][b_col + col]);
#pragma unroll
    for (int m = 0; m < kWarpSlotTiles; ++m) {
      const int slot = warp_first_slot() + m * kSlotStep;
      if (!kWhole && slot >= slots) break;
      uint32_t a[4];
      stage.inputs.load_a(a, slot, col);
#pragma unroll
      for (int n = 0; n < kWarpRows / 8; ++n)
        ptx::mma<T>(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
    }
  }
}

// The sums pass through shared memory, so that the results leave as whole vectors.
template <bool kScalesRows>
__device__ __forceinline__ void finish_tile(const ExpertProduct& p, ExpertTile tile, int first_row,
                                            const Sums& sums) {
  Shared& s = shared<Shared>();
#pragma unroll
  for (int m = 0; m < kWarpSlotTiles; ++m) {
#pragma unroll
    for (int n = 0; n < kWarpRows / 8; ++n) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        float* to =
            &s.sums[warp_first_slot() + m * kSlotStep + sum_row(i)][warp_first_row() + n * 8 + sum_col(i)];
        *reinterpret_cast<float2*>(to) = {sums[m][n][i], sums[m][n][i + 1]};
      }
    }
  }
  __syncthreads();
  const Weights w = weights_of(p, tile.expert);
  const Epilogue e = epilogue_of(p, tile.expert);
  const int rows_per_col = is_gate(e.activation) ? 2 : 1;
  const int vectors = kRows / kVector / rows_per_col;
  const int col = first_row / rows_per_col + thread_id() % vectors * kVector;
  if (col >= e.out.cols) return;
#pragma unroll 1
  for (int slot = thread_id() / vectors; slot < tile.slots; slot += kThreads / vectors) {
    finish_eight(e, w.rows, s.pairs[slot], col, [&](int64_t first) {
      Floats v = load8(&s.sums[slot][first - first_row], kVector);
      if constexpr (kScalesRows) {
#pragma unroll
        for (int i = 0; i < kVector; ++i) v[i] *= row_scale(w, static_cast<int>(first) + i);
      }
      return v;
    });
  }
}

template <class T, Quantization kFormat, bool kGrouped>
__global__ void __launch_bounds__(kThreads, 2) tiled_product_kernel(const ExpertProduct p) {
  await_inputs();
  Shared& s = shared<Shared>();
  const ExpertTile tile = find_tile<kSlots>(p.tiled, s.pairs);
  if (tile.slots == 0) return;
  const Weights w = weights_of(p, tile.expert);
  const int first_row = static_cast<int>(blockIdx.y) * kRows;
  const int cols = static_cast<int>(p.in.cols);

  // What an unused slot holds reaches only its own sums, which are dropped.
  int input_rows[kSlots / kCopyStep];
#pragma unroll
  for (int i = 0; i < kSlots / kCopyStep; ++i) {
    const int pair = s.pairs[i * kCopyStep + thread_id() / kRowVectors];
    input_rows[i] = pair == kNoPair ? kNoPair : pair / p.pairs_per_input;
  }
  WeightFeed<T, kFormat, kGrouped> weights(w, first_row);
  const auto start = [&](Stage& stage, int first_col) {
    weights.start(stage, first_col);
    const int col = thread_id() % kRowVectors * kVector;
    const bool valid = first_col + col < cols;
#pragma unroll
    for (int i = 0; i < kSlots / kCopyStep; ++i) {
      if (input_rows[i] == kNoPair) continue;
      ptx::cp_async(&stage.inputs.at[i * kCopyStep + thread_id() / kRowVectors][col],
                    element<T>(p.in, input_rows[i], valid ? first_col + col : 0), valid);
    }
  };

  Sums sums = {};
  const bool has_work = first_row + warp_first_row() < w.rows && warp_first_slot() < tile.slots;
  const bool has_all_slots = warp_first_slot() + kSlots - kSlotStep < tile.slots;
  // Each turn brings the columns from `next`, and multiplies those before them.
#pragma unroll 1
  for (int next = 0; next < cols + kDepth; next += kDepth) {
    Stage& coming = s.stages[next / kDepth % 2];
    const Stage& present = s.stages[1 - next / kDepth % 2];
    if (next < cols) start(coming, next);
    if (next > 0 && has_work) {
      if (has_all_slots && next <= cols) {
        multiply_stage<T, true>(present, kSlots, kDepth, sums);
      } else {
        multiply_stage<T, false>(present, tile.slots, cols - (next - kDepth), sums);
      }
    }
    if (next < cols) weights.finish(coming, next);
    ptx::cp_async_wait_all();
    __syncthreads();
  }
  finish_tile<kFormat == Quantization::Fp8 && !kGrouped>(p, tile, first_row, sums);
}

}  // namespace lockstep::cuda::expert_gemm
