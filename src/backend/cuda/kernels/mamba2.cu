#include "backend/cuda/kernels/arithmetic.h"
#include "backend/cuda/kernels/mamba.h"
#include "backend/cuda/kernels/tiles.h"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 128;

struct HeadParams {
  Step step;
  SsdScanArgs args;
  bool only_single_tokens;
};

// The grid is [run, head, part of the head's channels].
struct Head {
  int index;
  float decay_rate;
  float skip;
  Matrix b;
  Matrix c;
  float* state;

  __device__ __forceinline__ Head(const SsdScanArgs& a, const Run& run)
      : index(static_cast<int>(blockIdx.y)), decay_rate(a.a[index]), skip(a.d[index]) {
    const int group = (static_cast<int>(a.head_offset) + index) / static_cast<int>(a.heads_per_group);
    b = slice(a.b, group * a.state_size, a.state_size);
    c = slice(a.c, group * a.state_size, a.state_size);
    state = reinterpret_cast<float*>(a.state.base + run.slot * a.state.stride +
                                     index * state_bytes(a.state_size, a.head_dim));
  }

  __device__ __forceinline__ float dt(const SsdScanArgs& a, int64_t row) const {
    const float unclamped = softplus(load1(a.dt, row, index) + a.dt_bias[index]);
    return unclamped < a.dt_min ? a.dt_min : unclamped > a.dt_max ? a.dt_max : unclamped;
  }
};

constexpr int kTeamChannels = 4;

// A team of lanes holds the states of a few channels, eight of each channel's for each lane.
__global__ void __launch_bounds__(kThreads) scan_heads_kernel(const HeadParams p) {
  await_inputs();
  const SsdScanArgs& a = p.args;
  const Run run = p.step.runs[blockIdx.x];
  if (run.length == 0 || (p.only_single_tokens && run.length > 1)) return;
  const Head head(a, run);
  const int lanes = team_size(a.state_size, kVector);
  const int first_state = thread_id() % lanes * kVector;
  const int first_channel =
      (static_cast<int>(blockIdx.z) * thread_count() + thread_id()) / lanes * kTeamChannels;
  const int channels = min(kTeamChannels, static_cast<int>(a.head_dim) - first_channel);
  const int64_t column = head.index * a.head_dim + first_channel;
  float* state = head.state + first_channel * a.state_size + first_state;
  const int64_t held = a.state_size - first_state;

  Floats h[kTeamChannels];
#pragma unroll
  for (int j = 0; j < kTeamChannels; ++j) {
    h[j] = load8(state + j * a.state_size, j < channels && run.position > 0 ? held : 0);
  }
  for (int64_t row = run.first_row; row < run.first_row + run.length; ++row) {
    const float dt = head.dt(a, row);
    const float decay = __expf(dt * head.decay_rate);
    const Floats b = load8(head.b, row, first_state);
    const Floats c = load8(head.c, row, first_state);
    const Floats x = load8(slice(a.x, column, channels), row, 0);
    const Floats z = load8(slice(a.z, column, channels), row, 0);
    Floats out{};
#pragma unroll
    for (int j = 0; j < kTeamChannels; ++j) {
      float y = 0;
#pragma unroll
      for (int n = 0; n < kVector; ++n) {
        h[j][n] = fmaf(decay, h[j][n], dt * x[j] * b[n]);
        y = fmaf(h[j][n], c[n], y);
      }
      out[j] = fmaf(head.skip, x[j], team_sum(y, lanes)) * silu(z[j]);
    }
    if (first_state == 0) store8(slice(a.out, column, channels), row, 0, out);
  }
#pragma unroll
  for (int j = 0; j < kTeamChannels; ++j) store8(state + j * a.state_size, j < channels ? held : 0, h[j]);
}

// The chunked form (Dao and Gu, 2024), with s_t the sum of dt * a up to token t of a chunk:
//   y[p,t] = exp(s_t) sum_n h[p,n] c[t,n] + sum_(i <= t) x[i,p] mix[t,i]
//   mix[t,i] = exp(s_t - s_i) dt_i sum_n c[t,n] b[i,n]
//   h[p,n] = exp(s_last) h[p,n] + sum_i exp(s_last - s_i) dt_i x[i,p] b[i,n]
// A block walks one run's chunks for 64 channels p of a head. Each warp keeps 16 rows of h in its
// accumulators throughout, so nothing but the result and the last state goes to memory.
constexpr int kChunk = 64;
constexpr int kChunkChannels = 64;
constexpr int kChunkStates = 128;

struct ChunkShared {
  Tile<kChunk, kChunkStates> b;
  Tile<kChunk, kChunkStates> c;
  Tile<kChunk, kChunkChannels> x;
  Tile<kChunk, kChunk> mix;
  alignas(16) float y[kChunk][kChunkChannels + 4];
  float dt[kChunk];
  float s[kChunk];
};

// Rows from `tokens` on, and columns that `from` lacks, become zeros.
template <int kCols>
__device__ __forceinline__ void stage(Tile<kChunk, kCols>& tile, const Matrix& from, int64_t first_row,
                                      int tokens) {
#pragma unroll 2
  for (int i = thread_id() * kVector; i < kChunk * kCols; i += kThreads * kVector) {
    const int row = i / kCols;
    const int col = i % kCols;
    const auto* source = element<uint16_t>(from, first_row + row, col);
    const int64_t count = row < tokens ? from.cols - col : 0;
    if (is_whole_vector(source, count)) {
      ptx::cp_async(&tile.vector(row, col), source, true);
    } else {
      tile.vector(row, col) = load8_bits(source, count);
    }
  }
}

// One warp fills s.dt and s.s, two tokens a lane. Tokens past the end get dt = 0 and change nothing.
__device__ __forceinline__ void stage_steps(ChunkShared& s, const SsdScanArgs& a, const Head& head,
                                            int64_t first_row, int tokens) {
  const int t = 2 * lane_id();
  const float first = t < tokens ? head.dt(a, first_row + t) : 0;
  const float second = t + 1 < tokens ? head.dt(a, first_row + t + 1) : 0;
  float through = first + second;
  for (int offset = 1; offset < kWarp; offset *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, through, offset);
    if (lane_id() >= offset) through += earlier;
  }
  s.dt[t] = first;
  s.dt[t + 1] = second;
  s.s[t] = (through - second) * head.decay_rate;
  s.s[t + 1] = through * head.decay_rate;
}

// Each warp computes 16 rows of mix, as far as the diagonal.
template <class T>
__device__ __forceinline__ void compute_mix(ChunkShared& s, int states) {
  const int first = warp_id() * 16;
  for (int i = 0; i <= first; i += 16) {
    float dots[2][4] = {};
    for (int n = 0; n < states; n += 16) {
      uint32_t c[4];
      s.c.load_a(c, first, n);
      s.b.multiply_nk<T>(dots[0], dots[1], c, i, n);
    }
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      const int t = first + sum_row(e % 4);
      const int from = i + e / 4 * 8 + sum_col(0);
      const auto mixed = [&](int j) {
        return from + j <= t ? __expf(s.s[t] - s.s[from + j]) * s.dt[from + j] * dots[e / 4][e % 4 + j] : 0;
      };
      *reinterpret_cast<uint32_t*>(&s.mix.at[t][from]) = pack2<T>(mixed(0), mixed(1));
    }
  }
}

template <class T>
__device__ __forceinline__ void compute_outputs(ChunkShared& s, const float (&h)[kChunkStates / 8][4],
                                                int states, int tokens) {
  const int first = warp_id() * 16;
  for (int t = 0; t < tokens; t += 16) {
    float y[2][4] = {};
#pragma unroll
    for (int n = 0; n < kChunkStates / 8; n += 2) {
      if (n * 8 >= states) break;
      uint32_t rounded[4];
      sums_as_a<T>(rounded, h[n], h[n + 1]);
      s.c.multiply_nk<T>(y[0], y[1], rounded, t, n * 8);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) y[e / 4][e % 4] *= __expf(s.s[t + e / 4 * 8 + sum_col(e)]);
    for (int i = 0; i <= t; i += 16) {
      uint32_t x[4];
      s.x.load_a_transposed(x, i, first);
      s.mix.multiply_nk<T>(y[0], y[1], x, t, i);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) s.y[t + e / 4 * 8 + sum_col(e)][first + sum_row(e % 4)] = y[e / 4][e % 4];
  }
}

template <class T>
__device__ __forceinline__ void advance_state(const ChunkShared& s, float (&h)[kChunkStates / 8][4],
                                              int states, int tokens) {
  const float last = s.s[tokens - 1];
  const float decay = __expf(last);
#pragma unroll
  for (int e = 0; e < kChunkStates / 2; ++e) h[e / 4][e % 4] *= decay;
  for (int i = 0; i < tokens; i += 16) {
    uint32_t x[4];
    s.x.load_a_transposed(x, i, warp_id() * 16);
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int t = i + part / 2 * 8 + sum_col(0);
      const float2 pair = unpack2<T>(x[part]);
      x[part] = pack2<T>(pair.x * __expf(last - s.s[t]) * s.dt[t],
                         pair.y * __expf(last - s.s[t + 1]) * s.dt[t + 1]);
    }
#pragma unroll
    for (int n = 0; n < kChunkStates / 8; n += 2) {
      if (n * 8 >= states) break;
      s.b.multiply_kn<T>(h[n], h[n + 1], x, i, n * 8);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) scan_chunks_kernel(const HeadParams p) {
  await_inputs();
  const SsdScanArgs& a = p.args;
  const Run run = p.step.runs[blockIdx.x];
  if (run.length <= 1) return;
  auto& s = shared<ChunkShared>();
  const Head head(a, run);
  const int states = static_cast<int>(a.state_size);
  const int first_channel = static_cast<int>(blockIdx.z) * kChunkChannels;
  const int channels = min(kChunkChannels, static_cast<int>(a.head_dim) - first_channel);
  const int64_t column = head.index * a.head_dim + first_channel;
  const bool has_channels = warp_id() * 16 < channels;

  float h[kChunkStates / 8][4] = {};
  const auto for_each_state = [&](auto visit) {
#pragma unroll
    for (int e = 0; e < kChunkStates / 2; ++e) {
      const int channel = warp_id() * 16 + sum_row(e % 4);
      const int n = e / 4 * 8 + sum_col(e);
      if (channel < channels && n < states)
        visit(h[e / 4][e % 4], head.state[(first_channel + channel) * states + n]);
    }
  };
  if (run.position > 0) for_each_state([](float& held, float& stored) { held = stored; });

  for (int done = 0; done < run.length; done += kChunk) {
    const int tokens = min(kChunk, run.length - done);
    const int64_t first_row = run.first_row + done;
    stage(s.b, head.b, first_row, tokens);
    stage(s.c, head.c, first_row, tokens);
    stage(s.x, slice(a.x, column, channels), first_row, tokens);
    if (warp_id() == 0) stage_steps(s, a, head, first_row, tokens);
    ptx::cp_async_wait_all();
    __syncthreads();
    if (warp_id() * 16 < tokens) compute_mix<T>(s, states);
    __syncthreads();
    if (has_channels) {
      compute_outputs<T>(s, h, states, tokens);
      advance_state<T>(s, h, states, tokens);
    }
    __syncthreads();
    // No barrier need follow this loop. Of s.x a thread reads only the vectors that it staged itself, and
    // the next chunk writes s.y only after two barriers.
    for (int i = thread_id() * kVector; i < tokens * kChunkChannels; i += kThreads * kVector) {
      const int t = i / kChunkChannels;
      const int col = i % kChunkChannels;
      if (col >= channels) continue;
      const Floats z = load8(slice(a.z, column, channels), first_row + t, col);
      const Floats x = unpack8<T>(s.x.vector(t, col));
      Floats y = load8(&s.y[t][col], kVector);
#pragma unroll
      for (int j = 0; j < kVector; ++j) y[j] = fmaf(head.skip, x[j], y[j]) * silu(z[j]);
      store8(slice(a.out, column, channels), first_row + t, col, y);
    }
  }
  for_each_state([](float& held, float& stored) { stored = held; });
}

}  // namespace

void scan_heads(const Queue& queue, const Step& step, const SsdScanArgs& args, bool only_single_tokens) {
  const int64_t lanes = ceil_div(args.head_dim, kTeamChannels) * team_size(args.state_size, kVector);
  const int64_t threads = threads_for(lanes, kThreads);
  launch(queue, "the Mamba-2 scan",
         {.x = step.run_count, .y = args.heads, .z = ceil_div(lanes, threads), .threads = threads},
         scan_heads_kernel, HeadParams{step, args, only_single_tokens});
}

bool can_chunk(const Queue& queue, const SsdScanArgs& args) {
  return queue.sm >= 80 && args.x.dtype != DType::F32 && args.state_size <= kChunkStates;
}

void scan_head_chunks(const Queue& queue, const Step& step, const SsdScanArgs& args) {
  launch(queue, "the chunked Mamba-2 scan",
         {.x = step.run_count,
          .y = args.heads,
          .z = ceil_div(args.head_dim, kChunkChannels),
          .threads = kThreads,
          .shared_bytes = sizeof(ChunkShared)},
         args.x.dtype == DType::F16 ? scan_chunks_kernel<__half> : scan_chunks_kernel<__nv_bfloat16>,
         HeadParams{step, args, false});
}

}  // namespace lockstep::cuda
