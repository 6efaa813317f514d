#pragma once

#include "backend/cuda/kernels/arithmetic.h"
#include "backend/cuda/kernels/weight_loads.h"

// One block's part of a product that streams its weights, for the kernels of `linear` and of the experts.
// They say where a token's inputs lie, and finish(token, row, sums) takes the sums of weight rows `row`
// (even) and `row + 1`. The order of arithmetic depends only on the weights' shape and the number of warps.
namespace lockstep::cuda {

// The tensor-core GEMV takes weights as the 16-row operand, straight from global memory, and tokens as the
// 8-column one. A dot product may be taken in any order, so a lane feeds 16 consecutive bytes to its own
// slots of the fragments and nothing is shuffled. Four lanes make a step of 64 bytes of a row, and the warps
// of a block take spans of steps in turn.
inline constexpr int kTileTokens = 8;
inline constexpr int kStepBytes = 64;
inline constexpr int kSpanSteps = 4;

// No more than `most`, and all with about as many spans.
inline int64_t gemv_warps(const Weights& w, int64_t most) {
  const int64_t spans = ceil_div(w.row_bytes, kSpanSteps * kStepBytes);
  return spans <= 1 ? 1 : ceil_div(spans, ceil_div(spans, most));
}

constexpr int64_t gemv_shared_bytes(int64_t warps, int64_t tokens) { return warps * tokens * kTileRows * 4; }

// Multiplies kRowTiles tiles of weight rows by `tokens` tokens. load_input(tile, col) gives the eight inputs
// from `col` of token tile * kTileTokens + lane_id() / 4, or zeros if there are none. `room` has
// gemv_shared_bytes(). kGathers says that load_input keeps an address for each tile.
template <class T, Quantization kFormat, bool kGrouped, int kRowTiles, int kTokenTiles, bool kGathers,
          class Load, class Finish>
__device__ __forceinline__ void stream_rows(const Weights& w, int first_row, int tokens, std::byte* room,
                                            const Load& load_input, const Finish& finish) {
  constexpr int kPerLoad = weights_per_load(kFormat);
  constexpr int kTokens = kTokenTiles * kTileTokens;
  // Steps in flight: eight loads for each lane, or four where unpacking needs the registers.
  constexpr int kAhead = kRowTiles == 1                                     ? kSpanSteps
                         : has_four_bits(kFormat) || (kGrouped && kGathers) ? 1
                                                                            : 2;
  // Inputs load beside the weights where there are registers for it.
  constexpr bool kInputsAhead = kFormat == Quantization::None && kTokenTiles == 1;
  const int warps = thread_count() / kWarp;
  const int group = lane_id() / 4;
  const int quarter = lane_id() % 4;

  float sums[kRowTiles][kTokenTiles][4] = {};
  // A tile past the matrix's end repeats the last, and is dropped below.
  const auto row_of = [&](int r) { return min(first_row + r * 8 + group, w.padded_rows - 1); };
  const int row_bytes = static_cast<int>(w.row_bytes);
  for (int span = warp_id(); span * kSpanSteps * kStepBytes < row_bytes; span += warps) {
#pragma unroll 1
    for (int step = span * kSpanSteps; step < (span + 1) * kSpanSteps; step += kAhead) {
      uint4 bits[kAhead][2 * kRowTiles] = {};
      GroupHeader headers[kAhead][2 * kRowTiles] = {};
      [[maybe_unused]] uint4 early_inputs[kAhead];
      const int first_load = step * 4 + quarter;
#pragma unroll
      for (int s = 0; s < kAhead; ++s) {
        const int load = first_load + s * 4;
        if (load * 16 < row_bytes) {
#pragma unroll
          for (int r = 0; r < 2 * kRowTiles; ++r) {
            bits[s][r] =
                ptx::load_streaming(w.values + row_of(r) * w.row_bytes + first_load * 16 + s * kStepBytes);
            if constexpr (kGrouped) headers[s][r] = fetch_header(w, row_of(r), load * kPerLoad);
          }
        }
        if constexpr (kInputsAhead) early_inputs[s] = load_input(0, load * kPerLoad);
      }
#pragma unroll
      for (int s = 0; s < kAhead; ++s) {
        if ((step + s) * kStepBytes >= row_bytes) break;
        GroupFactors factors[2 * kRowTiles];
#pragma unroll
        for (int r = 0; r < 2 * kRowTiles; ++r)
          factors[r] = widen_header<kFormat>(headers[s][r], w.format.scale_type);
#pragma unroll
        for (int part = 0; part < kPerLoad / kVector; ++part) {
          const int col = (first_load + s * 4) * kPerLoad + part * kVector;
          uint4 a[2 * kRowTiles];
#pragma unroll
          for (int r = 0; r < 2 * kRowTiles; ++r)
            a[r] = operand<T, kFormat, kGrouped>(bits[s][r], part, factors[r]);
#pragma unroll
          for (int t = 0; t < kTokenTiles; ++t) {
            if (t > 0 && t * kTileTokens >= tokens) break;
            const uint4 x = kInputsAhead ? early_inputs[s] : load_input(t, col);
#pragma unroll
            for (int r = 0; r < kRowTiles; ++r) {
              const uint4 top = a[2 * r];
              const uint4 bottom = a[2 * r + 1];
              ptx::mma<T>(sums[r][t], {top.x, bottom.x, top.y, bottom.y}, x.x, x.y);
              ptx::mma<T>(sums[r][t], {top.z, bottom.z, top.w, bottom.w}, x.z, x.w);
            }
          }
        }
      }
    }
  }

  auto* partial = reinterpret_cast<float(*)[kTokens][kTileRows]>(room);  // One for each warp.
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
    if (r > 0) __syncthreads();
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        partial[warp_id()][t * kTileTokens + 2 * quarter + i % 2][group + i / 2 * 8] = sums[r][t][i];
      }
    }
    __syncthreads();
    for (int pair = thread_id(); pair < tokens * kTileRows / 2; pair += thread_count()) {
      const int token = pair / (kTileRows / 2);
      const int within = pair % (kTileRows / 2) * 2;
      const int row = first_row + r * kTileRows + within;
      if (row >= w.rows) continue;
      float2 total{};
      for (int warp = 0; warp < warps; ++warp) {
        total = {total.x + partial[warp][token][within], total.y + partial[warp][token][within + 1]};
      }
      if constexpr (kFormat == Quantization::Fp8 && !kGrouped) {
        // Rounded by itself, or only some variants of this kernel might fuse it with the bias.
        total = {__fmul_rn(total.x, row_scale(w, row)), __fmul_rn(total.y, row_scale(w, row + 1))};
      }
      finish(token, row, total);
    }
  }
}

// Tensor cores would round fp32 inputs, so here a team of lanes takes two weight rows and a few tokens.
inline constexpr int kFp32Threads = 128;
inline constexpr int kFp32Tokens = 4;

constexpr int fp32_team(int64_t cols) { return cols >= 1024 ? kWarp : team_size(cols, 4 * kVector); }

inline int64_t fp32_blocks(const Weights& w) {
  return ceil_div(ceil_div(w.rows, 2) * fp32_team(w.cols), kFp32Threads);
}

// The rows of `block`, one of fp32_blocks(). load_input(token, col) gives eight inputs, for a `col` below
// `cols`.
template <class Load, class Finish>
__device__ __forceinline__ void stream_rows_in_fp32(const Weights& w, int block, int64_t cols, int tokens,
                                                    const Load& load_input, const Finish& finish) {
  const int lanes = fp32_team(w.cols);
  const int lane = thread_id() % lanes;
  const int row = (block * kFp32Threads + thread_id()) / lanes * 2;
  const bool held = row < w.rows;
  float2 sums[kFp32Tokens] = {};
  for (int col = lane * kVector; held && col < cols; col += lanes * kVector) {
    const Floats first = load_weights(w, row, col);
    const Floats second = load_weights(w, row + 1, col);
#pragma unroll
    for (int t = 0; t < kFp32Tokens; ++t) {
      if (t >= tokens) break;
      const Floats x = load_input(t, col);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        sums[t] = {fmaf(first[i], x[i], sums[t].x), fmaf(second[i], x[i], sums[t].y)};
      }
    }
  }
#pragma unroll
  for (int t = 0; t < kFp32Tokens; ++t) {
    if (t >= tokens) break;
    const float2 total = {team_sum(sums[t].x, lanes), team_sum(sums[t].y, lanes)};
    if (held && lane == 0) finish(t, row, total);
  }
}

}  // namespace lockstep::cuda
