#include "backend/cuda/kernels/delta_head.h"
#include "backend/cuda/kernels/tiles.h"

// The gated delta rule in chunks (Yang, Kautz and Hatamizadeh, 2024). Let h be the state before a chunk, q
// and k be normalized, and s_t be the sum of the log decays up to token t. Each token adds k_t u_t^T to the
// state:
//   u_t + beta_t sum_(i < t) exp(s_t - s_i) (k_t . k_i) u_i = beta_t (v_t - exp(s_t) h^T k_t)
//   out_t = exp(s_t) h^T q_t + sum_(i <= t) mix[t,i] u_i,  where mix[t,i] = exp(s_t - s_i) (q_t . k_i)
//   h = exp(s_last) h + sum_i exp(s_last - s_i) k_i u_i^T
// The first line is a triangular system, and `solver` is the matrix that takes its right-hand brackets to u.
// Neither that nor `mix` depends on the state. So a block, which walks one run for some columns of one head,
// has two kinds of warp. Each preparing warp loads a chunk and works out those two matrices. Meanwhile each
// scanning warp takes 16 columns of h, which stay in its accumulators, through the chunks of the round
// before.
//
// A chunk is as short as one mma. A longer one would spend more products on each token and save none, and its
// system would no longer fit one warp's registers.
namespace lockstep::cuda {
namespace {

constexpr int kChunk = 16;
constexpr int kKeyDim = 128;  // Shorter keys are padded with zeros.
constexpr int kPreparingWarps = 4;
constexpr int kRoundTokens = kPreparingWarps * kChunk;
constexpr int kWarpColumns = 16;
constexpr int kMostColumns = 64;
constexpr int kMostThreads = (kPreparingWarps + kMostColumns / kWarpColumns) * kWarp;
// h and u can be a few times as large as any v, so they are held this much smaller, to fit fp16 as operands.
constexpr float kHeadroom = 4;
// Nothing of a state is left after such a decay, and a stronger one would swamp the later ones in s.
constexpr float kLeastLogDecay = -30;

struct ChunkParams {
  Step step;
  DeltaScanArgs args;
  int block_columns;
};

// 16 x 16 sums, as a left and a right tile.
struct Sums {
  float tiles[2][4] = {};

  __device__ __forceinline__ float& operator[](int e) { return tiles[e / 4][e % 4]; }
  __device__ __forceinline__ float operator[](int e) const { return tiles[e / 4][e % 4]; }
  static __device__ __forceinline__ int row(int e) { return sum_row(e % 4); }
  static __device__ __forceinline__ int col(int e) { return e / 4 * 8 + sum_col(e); }
};

// 16 x 16 values, laid out as operand a.
struct alignas(16) Operand {
  uint32_t words[4];
};

template <class T>
__device__ __forceinline__ Operand rounded(const Sums& sums) {
  Operand operand;
  sums_as_a<T>(operand.words, sums.tiles[0], sums.tiles[1]);
  return operand;
}

// sums += a * b^T
template <class T>
__device__ __forceinline__ void add_product(Sums& sums, const Operand& a, const Operand& b) {
  ptx::mma<T>(sums.tiles[0], a.words, b.words[0], b.words[2]);
  ptx::mma<T>(sums.tiles[1], a.words, b.words[1], b.words[3]);
}

// A prepared chunk. Tokens past the run's end are zeros that neither decay nor change the state. Rounding q
// and k again would make equal keys unequal to their own norms, so they are kept as given, and the scales
// below normalize them.
struct Chunk {
  Tile<kChunk, kKeyDim> q;
  Tile<kChunk, kKeyDim> k;  // In fp16, times a power of two that brings its norm near 1.
  Tile<kChunk, kMostColumns> v;
  Operand solver[kWarp];  // By lane.
  Operand mix[kWarp];
  float query_scale[kChunk];   // With exp(s_t).
  float key_scale[kChunk];     // With exp(s_t).
  float update_scale[kChunk];  // The key's, with exp(s_last - s_t).
  float decay;                 // exp(s_last)
};

struct ChunkShared {
  Chunk rounds[2][kPreparingWarps];
};
static_assert(sizeof(ChunkShared) <= 99 * 1024, "a block of sm_86 or sm_89 can have no more");

// How many blocks a multiprocessor has the shared memory for, and so must have the registers for.
#if __CUDA_ARCH__ >= 900
constexpr int kResidentBlocks = 2;
#else
constexpr int kResidentBlocks = 1;
#endif

// A chunk's queries or keys. A lane holds a quarter of each of the two rows that it has sums for.
struct Rows {
  static constexpr int kVectors = kKeyDim / (4 * kVector);
  uint4 vectors[2][kVectors];

  static __device__ __forceinline__ int row(int r) { return sum_row(2 * r); }
  static __device__ __forceinline__ int col(int j) { return (4 * j + lane_id() % 4) * kVector; }

  __device__ __forceinline__ Rows(const Matrix& from, int first_row, int tokens) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto* own = reinterpret_cast<const uint4*>(element<uint16_t>(from, first_row + row(r), col(0)));
      const int cols = row(r) < tokens ? static_cast<int>(from.cols) : 0;
#pragma unroll
      for (int j = 0; j < kVectors; ++j) vectors[r][j] = col(j) < cols ? own[4 * j] : uint4{};
    }
  }

  // 16 of the columns. They are out of order, which no dot product of two rows notices.
  __device__ __forceinline__ Operand part(int index) const {
    const uint4& upper = vectors[0][index / 2];
    const uint4& lower = vectors[1][index / 2];
    return index % 2 == 0 ? Operand{{upper.x, lower.x, upper.y, lower.y}}
                          : Operand{{upper.z, lower.z, upper.w, lower.w}};
  }

  __device__ __forceinline__ void store(Tile<kChunk, kKeyDim>& tile) const {
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i)
      tile.vector(row(i / kVectors), col(i % kVectors)) = vectors[i / kVectors][i % kVectors];
  }
};

// Where there is a value for each token of a chunk, lanes t and t + 16 hold token t's.
__device__ __forceinline__ int own_token() { return lane_id() % kChunk; }
__device__ __forceinline__ float of_token(float value, int t) { return __shfl_sync(kAllLanes, value, t); }

__device__ __forceinline__ float diagonal(const Sums& sums) {
  const bool odd = sum_row(0) % 2 == 1;
  const int holder = own_token() % 8 * 4 + own_token() % 8 / 2;
  const float upper = __shfl_sync(kAllLanes, odd ? sums[1] : sums[0], holder);
  const float lower = __shfl_sync(kAllLanes, odd ? sums[7] : sums[6], holder);
  return own_token() < 8 ? upper : lower;
}

__device__ __forceinline__ float running_sum(float value) {
#pragma unroll
  for (int offset = 1; offset < kChunk; offset *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, value, offset);
    if (own_token() >= offset) value += earlier;
  }
  return value;
}

// Multiplies each key by the least power of two above its `scale`, and returns what is left of that. The
// norms may lie further apart than fp16's range, and u is rounded with the scale in it.
__device__ __forceinline__ float balance(Rows& keys, float scale) {
  const float power = 2 * __uint_as_float(__float_as_uint(scale) & 0x7f800000U);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const __half2 factor = __float2half2_rn(of_token(power, Rows::row(r)));
    const auto times_factor = [&](uint32_t bits) {
      const __half2 pair = __hmul2(*reinterpret_cast<const __half2*>(&bits), factor);
      return *reinterpret_cast<const uint32_t*>(&pair);
    };
#pragma unroll
    for (uint4& v : keys.vectors[r])
      v = {times_factor(v.x), times_factor(v.y), times_factor(v.z), times_factor(v.w)};
  }
  return __fdividef(scale, power);
}

// x becomes (I + below)^-1 x, where `below` is strictly lower triangular and x is lower triangular. Forward
// substitution in fp32 meets no value above 1 here. Summing powers of `below` would be quicker, but for equal
// keys those reach the thousands before they cancel.
__device__ __forceinline__ void substitute(const Sums& below, Sums& x) {
#pragma unroll
  for (int i = 0; i < kChunk - 1; ++i) {
    // Row i is final, and each later row loses a multiple of it.
    const int half = i / 8;
    float multiples[2] = {};
#pragma unroll
    for (int r = half; r < 2; ++r)
      multiples[r] = __shfl_sync(kAllLanes, below[4 * half + 2 * r + i % 2], lane_id() / 4 * 4 + i % 8 / 2);
#pragma unroll
    for (int c = 0; c < 2 + 2 * half; ++c) {
      const int upper = c / 2 * 4 + c % 2;
      const float source = __shfl_sync(kAllLanes, x[upper + 2 * half], i % 8 * 4 + lane_id() % 4);
#pragma unroll
      for (int r = half; r < 2; ++r) x[upper + 2 * r] = fmaf(-multiples[r], source, x[upper + 2 * r]);
    }
  }
}

__device__ __forceinline__ void start_copying_values(Chunk& chunk, const Matrix& v, int first_row,
                                                     int tokens) {
  constexpr int kRowLanes = kMostColumns / kVector;
  const int col = lane_id() % kRowLanes * kVector;
  const bool has_col = col < static_cast<int>(v.cols);
#pragma unroll 1
  for (int row = lane_id() / kRowLanes; row < kChunk; row += kWarp / kRowLanes) {
    ptx::cp_async(&chunk.v.vector(row, col),
                  element<uint16_t>(v, first_row + min(row, tokens - 1), has_col ? col : 0),
                  row < tokens && has_col);
  }
}

template <class T>
__device__ __forceinline__ void prepare(Chunk& chunk, const DeltaScanArgs& a, const DeltaHead& head,
                                        int first_row, int tokens) {
  start_copying_values(chunk, head.v, first_row, tokens);
  const Rows q(head.q, first_row, tokens);
  Rows k(head.k, first_row, tokens);
  float log_decay = 0;
  float beta = 0;
  if (own_token() < tokens) {
    const uint32_t dt_bits = *element<uint16_t>(a.dt, first_row + own_token(), head.index);
    const uint32_t beta_bits = *element<uint16_t>(a.beta, first_row + own_token(), head.index);
    beta = times_sigmoid(1, unpack2<T>(beta_bits).x);
    log_decay = head.log_decay(unpack2<T>(dt_bits).x);
  }
  const float s = running_sum(log_decay < kLeastLogDecay ? kLeastLogDecay : log_decay);

  Sums qq;
  Sums kk;
  Sums qk;
#pragma unroll
  for (int part = 0; part < kKeyDim / 16; ++part) {
    add_product<T>(qq, q.part(part), q.part(part));
    add_product<T>(kk, k.part(part), k.part(part));
    add_product<T>(qk, q.part(part), k.part(part));
  }
  const float query_scale = inverse_norm(diagonal(qq));
  const float key_scale = inverse_norm(diagonal(kk));
  float stored_key_scale = key_scale;
  if constexpr (std::is_same_v<T, __half>) stored_key_scale = balance(k, key_scale);
  q.store(chunk.q);
  k.store(chunk.k);
  const float last = of_token(s, kChunk - 1);
  if (lane_id() < kChunk) {
    chunk.query_scale[lane_id()] = __expf(s) * query_scale;
    chunk.key_scale[lane_id()] = __expf(s) * stored_key_scale;
    chunk.update_scale[lane_id()] = __expf(last - s) * stored_key_scale;
    if (lane_id() == 0) chunk.decay = __expf(last);
  }

  Sums below;
  Sums solver;
  Sums mix;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int t = Rows::row(r);
    const float row_s = of_token(s, t);
    const float row_beta = of_token(beta, t);
    const float row_key_scale = of_token(key_scale, t);
    const float row_query_scale = of_token(query_scale, t);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int e = c / 2 * 4 + 2 * r + c % 2;
      const int i = Sums::col(e);
      // Above the diagonal this may be infinite.
      const float weight = __expf(row_s - of_token(s, i)) * of_token(key_scale, i);
      below[e] = i < t ? kk[e] * weight * row_key_scale * row_beta : 0;
      mix[e] = i <= t ? qk[e] * weight * row_query_scale : 0;
      solver[e] = i == t ? row_beta : 0;
    }
  }
  substitute(below, solver);
  chunk.solver[lane_id()] = rounded<T>(solver);
  chunk.mix[lane_id()] = rounded<T>(mix);
  ptx::cp_async_wait_all();
}

// Both kinds of warp pass one barrier in each round: these after they have filled its chunks, and the others
// before they read them. So a round's chunks are free again after the next round's barrier.
template <class T>
__device__ __forceinline__ void prepare_run(const DeltaScanArgs& a, const DeltaHead& head, const Run& run,
                                            int warp) {
  for (int round = 0; round * kRoundTokens < run.length; ++round) {
    const int done = round * kRoundTokens + warp * kChunk;
    if (const int ahead = done + kRoundTokens + own_token(); ahead < run.length) {
      // A cache line holds 64 values.
      const int col = min(lane_id() / kChunk * 64, static_cast<int>(head.k.cols) - 1);
      prefetch(head.q, run.first_row + ahead, col);
      prefetch(head.k, run.first_row + ahead, col);
      prefetch(head.v, run.first_row + ahead, 0);
    }
    if (done < run.length) {
      prepare<T>(shared<ChunkShared>().rounds[round % 2][warp], a, head, run.first_row + done,
                 min(kChunk, run.length - done));
    }
    ptx::barrier_between_roles();
  }
}

// A scanning warp's share of h^T / kHeadroom: [16 columns, kKeyDim].
using State = Sums[kKeyDim / 16];

// Advances the state, and returns the outputs, [token, column], without their constant factors. Every other
// product here is transposed, as the state is, so that its sums are the next one's operand where they lie.
template <class T>
__device__ __forceinline__ Sums scan(State& h, const Chunk& chunk, int first_column) {
  Sums recalled;
  Sums out;
#pragma unroll
  for (int part = 0; part < kKeyDim / 16; ++part) {
    const Operand state = rounded<T>(h[part]);
    Operand q;
    chunk.k.multiply_nk<T>(recalled.tiles[0], recalled.tiles[1], state.words, 0, part * 16);
    chunk.q.load_a(q.words, 0, part * 16);
    add_product<T>(out, q, state);
  }
  Operand v;
  chunk.v.load_a_transposed(v.words, 0, first_column);
  Sums missing;
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const float2 pair = unpack2<T>(v.words[e / 2]);
    missing[e] =
        fmaf(-chunk.key_scale[Sums::col(e)], recalled[e], (e % 2 == 0 ? pair.x : pair.y) / kHeadroom);
    out[e] *= chunk.query_scale[Sums::row(e)];
  }
  Sums u;
  add_product<T>(u, rounded<T>(missing), Operand(chunk.solver[lane_id()]));
  add_product<T>(out, Operand(chunk.mix[lane_id()]), rounded<T>(u));

#pragma unroll
  for (int e = 0; e < 8; ++e) u[e] *= chunk.update_scale[Sums::col(e)];
  const Operand update = rounded<T>(u);
  const float decay = chunk.decay;
#pragma unroll
  for (int part = 0; part < kKeyDim / 16; ++part) {
#pragma unroll
    for (int e = 0; e < 8; ++e) h[part][e] *= decay;
    chunk.k.multiply_kn<T>(h[part].tiles[0], h[part].tiles[1], update.words, 0, part * 16);
  }
  return out;
}

template <class T>
__device__ __forceinline__ void scan_run(const DeltaHead& head, const Run& run, int first_column) {
  const int columns = static_cast<int>(head.v.cols);
  const int key_dim = static_cast<int>(head.k.cols);
  State h;
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int column = first_column + sum_row(2 * r);
      auto* own = reinterpret_cast<float2*>(head.state + column * key_dim + sum_col(0));
      const int held = column < columns ? key_dim : 0;
#pragma unroll
      for (int n = 0; n < kKeyDim; n += 8) {
        float(&tile)[4] = h[n / 16].tiles[n / 8 % 2];
        if (n < held) visit(tile[2 * r], tile[2 * r + 1], own[n / 2]);
      }
    }
  };
  if (run.position > 0) {
    for_each_pair([](float& x, float& y, const float2& stored) {
      const float2 pair = stored;
      x = pair.x;
      y = pair.y;
    });
    // Apart from the loads, so that none of those waits for the one before.
#pragma unroll
    for (int i = 0; i < kKeyDim / 2; ++i) h[i / 8][i % 8] /= kHeadroom;
  }

  const float out_scale = kHeadroom * rsqrtf(static_cast<float>(key_dim));
  for (int done = 0; done < run.length; done += kChunk) {
    if (done % kRoundTokens == 0) ptx::barrier_between_roles();
    const Chunk& chunk = shared<ChunkShared>().rounds[done / kRoundTokens % 2][done % kRoundTokens / kChunk];
    const Sums out = scan<T>(h, chunk, first_column);
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      const int t = done + Sums::row(e);
      const int column = first_column + Sums::col(e);
      if (t < run.length && column < columns) {
        *reinterpret_cast<uint32_t*>(element<uint16_t>(head.out, run.first_row + t, column)) =
            pack2<T>(out[e] * out_scale, out[e + 1] * out_scale);
      }
    }
  }
  for_each_pair([](float x, float y, float2& stored) { stored = {x * kHeadroom, y * kHeadroom}; });
}

// The grid is [run, head, part of the head's columns].
template <class T>
__global__ void __launch_bounds__(kMostThreads, kResidentBlocks) delta_chunks_kernel(const ChunkParams p) {
  await_inputs();
  const Run run = p.step.runs[blockIdx.x];
  if (run.length <= 1) return;
  const DeltaHead head(p.args, run, static_cast<int>(blockIdx.z) * p.block_columns, p.block_columns);
  // Through a shuffle, so that the compiler knows that a warp's lanes take one branch together.
  const int warp = __shfl_sync(kAllLanes, warp_id(), 0);
  if (warp < kPreparingWarps) {
    prepare_run<T>(p.args, head, run, warp);
  } else {
    scan_run<T>(head, run, (warp - kPreparingWarps) * kWarpColumns);
  }
}

bool is_in_whole_vectors(const Matrix& m) {
  return reinterpret_cast<uintptr_t>(m.data) % 16 == 0 && m.stride % kVector == 0;
}

}  // namespace

bool can_chunk(const Queue& queue, const DeltaScanArgs& args) {
  return queue.sm >= 80 && args.q.dtype != DType::F32 && args.key_dim <= kKeyDim &&
         args.key_dim % kVector == 0 && args.value_dim % kVector == 0 && is_in_whole_vectors(args.q) &&
         is_in_whole_vectors(args.k) && is_in_whole_vectors(args.v) && is_in_whole_vectors(args.out);
}

void scan_delta_chunks(const Queue& queue, const Step& step, const DeltaScanArgs& args, int64_t long_runs) {
  // Each block of a head prepares the same chunks, so blocks are narrowed only to use idle multiprocessors.
  int columns = kMostColumns;
  while (columns > kWarpColumns &&
         (columns / 2 >= args.value_dim ||
          long_runs * args.heads * ceil_div(args.value_dim, columns / 2) <= queue.multiprocessors)) {
    columns /= 2;
  }
  launch(queue, "the chunked delta scan",
         {.x = step.run_count,
          .y = args.heads,
          .z = ceil_div(args.value_dim, columns),
          .threads = (kPreparingWarps + columns / kWarpColumns) * kWarp,
          .shared_bytes = sizeof(ChunkShared)},
         args.q.dtype == DType::F16 ? delta_chunks_kernel<__half> : delta_chunks_kernel<__nv_bfloat16>,
         ChunkParams{step, args, columns});
}

}  // namespace lockstep::cuda
