#include "backend/cuda/kernels/linear.h"

#include "backend/cuda/kernels/fp8_rows.h"
#include "backend/cuda/kernels/weight_loads.h"

namespace lockstep::cuda {
namespace {

__device__ __forceinline__ float gated(const Epilogue& e, float gate, float up) {
  return (e.activation == Activation::SiluGate ? silu(gate) : gelu_tanh(gate)) * up;
}

__device__ __forceinline__ float activate(const Epilogue& e, float x) {
  switch (e.activation) {
    case Activation::SoftCap: return soft_cap(x, e.cap);
    case Activation::GeluTanh: return gelu_tanh(x);
    case Activation::GeluErf: return 0.5F * x * (1 + erff(x * 0.70710678119F));
    case Activation::Relu: return x < 0 ? 0 : x;
    case Activation::Silu: return silu(x);
    default: return x;
  }
}

// Finishes the sums of weight rows `first` (even) and `first + 1`.
__device__ __forceinline__ void finish_pair(const Epilogue& e, int weight_rows, int64_t token, int first,
                                            float2 sums) {
  const bool both = first + 1 < weight_rows;
  if (e.bias != nullptr) sums = {sums.x + e.bias[first], both ? sums.y + e.bias[first + 1] : 0};
  if (is_gate(e.activation)) {
    store1(e.out, token, first / 2, gated(e, sums.x, sums.y));
    return;
  }
#pragma unroll 1
  for (int col = first; col <= first + (both ? 1 : 0); ++col) {
    const float sum = col == first ? sums.x : sums.y;
    store1(e.out, token, col, col >= e.activation_from ? activate(e, sum) : sum);
  }
}

struct GemvParams {
  Matrix in;
  Weights weights;
  Epilogue epilogue;
};

// The tensor-core GEMV takes weights as the 16-row operand, straight from global memory, and tokens as the
// 8-column one. A dot product may be taken in any order, so a lane feeds 16 consecutive bytes to its own
// slots of the fragments and nothing is shuffled. Four lanes make a step of 64 bytes of a row, and the warps
// of a block take spans of steps in turn.
constexpr int kTileTokens = 8;
constexpr int kStepBytes = 64;
constexpr int kSpanSteps = 4;
constexpr int kMaxWarps = 16;

constexpr int weights_per_load(Quantization q) {
  return q == Quantization::None ? 8 : q == Quantization::Int4 ? 32 : 16;
}

// Vector `part` of the weights in one load, as T. Without kGrouped they are unquantized, or else kFp8ByRow,
// whose scale is left for the epilogue.
template <class T, Quantization kFormat, bool kGrouped>
__device__ __forceinline__ uint4 operand(uint4 bits, int part, GroupFactors factors) {
  const uint2 bytes = part % 2 == 0 ? uint2{bits.x, bits.y} : uint2{bits.z, bits.w};
  if constexpr (kGrouped) {
    return pack8<T>(widen_levels<kFormat, false>(bytes, part >= 2, factors));
  } else if constexpr (kFormat == Quantization::None) {
    return bits;
  } else if constexpr (std::is_same_v<T, __half>) {
    return fp8_to_half8(bytes);
  } else {
    return pack8<T>(unpack8<__half>(fp8_to_half8(bytes)));
  }
}

// Asks L2 for the start of the block's rows, so that memory stays busy while the previous kernel ends.
__device__ __forceinline__ void prefetch_rows(const Weights& w, int first_row, int rows) {
  constexpr int kLine = 128;
  const int row = first_row + thread_id() % rows;
  if (row >= w.padded_rows) return;
  for (int round = 0; round < 2; ++round) {
    const int offset = (round * thread_count() + thread_id()) / rows * kLine;
    if (offset < w.row_bytes) ptx::prefetch_l2(w.values + row * w.row_bytes + offset);
  }
}

// The plain kernel for few tokens fits twice on a multiprocessor, so that a short matrix takes one wave.
template <class T, Quantization kFormat, bool kGrouped, int kRowTiles, int kTokenTiles>
__global__ void __launch_bounds__(kMaxWarps* kWarp, kTokenTiles == 1 && !kGrouped ? 2 : 1)
    gemv_kernel(const GemvParams p) {
  constexpr int kPerLoad = weights_per_load(kFormat);
  constexpr int kTokens = kTokenTiles * kTileTokens;
  // Steps in flight: eight loads for each lane, or four where unpacking needs the registers.
  constexpr int kAhead = kRowTiles == 1 ? kSpanSteps : kFormat == Quantization::Int4 ? 1 : 2;
  // Inputs load beside the weights where there are registers for it.
  constexpr bool kInputsAhead = kFormat == Quantization::None && kTokenTiles == 1;
  const Weights& w = p.weights;
  const int first_row = static_cast<int>(blockIdx.x) * kRowTiles * kTileRows;
  const int64_t first_token = int64_t{blockIdx.y} * kTokens;
  const int tokens = min(kTokens, static_cast<int>(p.in.rows - first_token));
  const int in_cols = static_cast<int>(p.in.cols);
  const int warps = thread_count() / kWarp;
  const int group = lane_id() / 4;
  const int quarter = lane_id() % 4;
  if (blockIdx.y == 0) prefetch_rows(w, first_row, kRowTiles * kTileRows);
  await_inputs();

  float sums[kRowTiles][kTokenTiles][4] = {};
  const T* inputs = element<T>(p.in, first_token + group, 0);
  const auto load_input = [&](int tile, int col) {
    if (tile * kTileTokens + group >= tokens || col >= in_cols) return uint4{};
    return *reinterpret_cast<const uint4*>(inputs + tile * kTileTokens * p.in.stride + col);
  };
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

  auto* partial = reinterpret_cast<float(*)[kTokens][kTileRows]>(dynamic_shared());  // One for each warp.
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
      finish_pair(p.epilogue, w.rows, first_token + token, row, total);
    }
  }
}

template <class T, Quantization kFormat, bool kGrouped>
void launch_gemv(const Queue& queue, const GemvParams& p) {
  // A matrix with few rows makes few blocks, so each gets more warps to keep as many loads in flight.
  const int64_t most_warps = p.weights.rows <= 8192 ? kMaxWarps : kMaxWarps / 2;
  const int64_t spans = ceil_div(p.weights.row_bytes, kSpanSteps * kStepBytes);
  const int64_t warps = ceil_div(spans, ceil_div(spans, most_warps));
  const bool narrow = p.in.rows <= kTileTokens;
  const int64_t rows = narrow ? kTileRows : 2 * kTileRows;
  const int64_t tokens = narrow ? kTileTokens : 4 * kTileTokens;
  launch(queue, "the GEMV",
         {.x = ceil_div(p.weights.rows, rows),
          .y = ceil_div(p.in.rows, tokens),
          .threads = warps * kWarp,
          .shared_bytes = warps * tokens * kTileRows * 4},
         narrow ? gemv_kernel<T, kFormat, kGrouped, 1, 1> : gemv_kernel<T, kFormat, kGrouped, 2, 4>, p);
}

template <class T>
void launch_gemv(const Queue& queue, const GemvParams& p) {
  if (p.weights.format == kFp8ByRow) return launch_gemv<T, Quantization::Fp8, false>(queue, p);
  switch (p.weights.format.element) {
    case Quantization::None: return launch_gemv<T, Quantization::None, false>(queue, p);
    case Quantization::Int8: return launch_gemv<T, Quantization::Int8, true>(queue, p);
    case Quantization::Int4: return launch_gemv<T, Quantization::Int4, true>(queue, p);
    case Quantization::Fp8: return launch_gemv<T, Quantization::Fp8, true>(queue, p);
  }
}

// Tensor cores would round fp32 inputs, so here a team of lanes takes two weight rows and a few tokens.
constexpr int kFp32Threads = 128;
constexpr int kFp32Tokens = 4;

constexpr int fp32_team(int64_t cols) { return cols >= 1024 ? kWarp : team_size(cols, 4 * kVector); }

__global__ void __launch_bounds__(kFp32Threads) gemv_fp32_kernel(const GemvParams p) {
  await_inputs();
  const int lanes = fp32_team(p.weights.cols);
  const int lane = thread_id() % lanes;
  const int row = (static_cast<int>(blockIdx.x) * kFp32Threads + thread_id()) / lanes * 2;
  const int64_t first_token = int64_t{blockIdx.y} * kFp32Tokens;
  const int tokens = min(kFp32Tokens, static_cast<int>(p.in.rows - first_token));
  const bool held = row < p.weights.rows;
  float2 sums[kFp32Tokens] = {};
  for (int col = lane * kVector; held && col < p.in.cols; col += lanes * kVector) {
    const Floats first = load_weights(p.weights, row, col);
    const Floats second = load_weights(p.weights, row + 1, col);
#pragma unroll
    for (int t = 0; t < kFp32Tokens; ++t) {
      if (t >= tokens) break;
      const Floats x = load8(element<float>(p.in, first_token + t, col), kVector);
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
    if (held && lane == 0) finish_pair(p.epilogue, p.weights.rows, first_token + t, row, total);
  }
}

constexpr int kFinishThreads = 256;

struct FinishParams {
  Matrix sums;
  const float* row_scales;
  const float* column_scales;
  Epilogue epilogue;
};

__device__ __forceinline__ void finish_vector(const FinishParams& p, int64_t row, int64_t col) {
  const Epilogue& e = p.epilogue;
  const auto biased = [&](int64_t first) {
    Floats v = load8(p.sums, row, first);
    if (p.row_scales != nullptr) {
      const Floats scales = scaled(load8(p.column_scales + first, p.sums.cols - first), p.row_scales[row]);
#pragma unroll
      for (int i = 0; i < kVector; ++i) v[i] *= scales[i];
    }
    if (e.bias != nullptr) {
      const Floats bias = load8(e.bias + first, p.sums.cols - first);
#pragma unroll
      for (int i = 0; i < kVector; ++i) v[i] += bias[i];
    }
    return v;
  };
  Floats v;
  if (is_gate(e.activation)) {
    const Floats low = biased(2 * col);
    const Floats high = biased(2 * col + kVector);
#pragma unroll
    for (int i = 0; i < kVector / 2; ++i) {
      v[i] = gated(e, low[2 * i], low[2 * i + 1]);
      v[i + kVector / 2] = gated(e, high[2 * i], high[2 * i + 1]);
    }
  } else {
    v = biased(col);
#pragma unroll
    for (int i = 0; i < kVector; ++i) v[i] = col + i >= e.activation_from ? activate(e, v[i]) : v[i];
  }
  store8(e.out, row, col, v);
}

__global__ void __launch_bounds__(kFinishThreads) finish_kernel(const FinishParams p) {
  await_inputs();
  const int64_t col = (int64_t{blockIdx.y} * thread_count() + thread_id()) * kVector;
  if (col < p.epilogue.out.cols) finish_vector(p, blockIdx.x, col);
}

constexpr int kRowThreads = 512;

struct FinishAndQuantizeParams {
  FinishParams finish;
  Matrix in;
  Fp8Rows out;
};

// One block for each row, which the later passes find in cache.
__global__ void __launch_bounds__(kRowThreads) finish_and_quantize_kernel(const FinishAndQuantizeParams p) {
  await_inputs_and_hold_next();
  for (int col = thread_id() * kVector; col < p.finish.sums.cols; col += thread_count() * kVector) {
    finish_vector(p.finish, blockIdx.x, col);
  }
  __syncthreads();
  quantize_fp8_row(p.in, blockIdx.x, p.out);
}

}  // namespace

void gemv(const Queue& queue, const Matrix& in, const Weights& weights, const Epilogue& epilogue) {
  const GemvParams params{in, weights, epilogue};
  if (in.dtype == DType::F16) return launch_gemv<__half>(queue, params);
  if (in.dtype == DType::BF16) return launch_gemv<__nv_bfloat16>(queue, params);
  launch(queue, "the fp32 GEMV",
         {.x = ceil_div(ceil_div(weights.rows, 2) * fp32_team(weights.cols), kFp32Threads),
          .y = ceil_div(in.rows, kFp32Tokens),
          .threads = kFp32Threads},
         gemv_fp32_kernel, params);
}

void finish_sums(const Queue& queue, const Matrix& sums, const float* row_scales, const float* column_scales,
                 const Epilogue& epilogue) {
  const int64_t vectors = ceil_div(epilogue.out.cols, kVector);
  const int64_t threads = threads_for(vectors, kFinishThreads);
  launch(queue, "the GEMM's epilogue", {.x = sums.rows, .y = ceil_div(vectors, threads), .threads = threads},
         finish_kernel, FinishParams{sums, row_scales, column_scales, epilogue});
}

void finish_and_quantize(const Queue& queue, const Epilogue& epilogue, const Matrix& in, const Fp8Rows& out) {
  launch(queue, "the GEMM's epilogue with FP8 quantization",
         {.x = in.rows,
          .threads = threads_for(ceil_div(in.cols, kVector), kRowThreads),
          .shared_bytes = sizeof(WarpValues)},
         finish_and_quantize_kernel,
         FinishAndQuantizeParams{{epilogue.out, nullptr, nullptr, epilogue}, in, out});
}

}  // namespace lockstep::cuda
