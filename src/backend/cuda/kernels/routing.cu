#include "backend/cuda/kernels/routing.h"

#include <algorithm>

#include "backend/cuda/kernels/router.h"
#include "backend/cuda/kernels/rows.h"

namespace lockstep::cuda {
namespace {

constexpr int kMostSortThreads = 1024;
static_assert(kMaxExperts <= kMostSortThreads);

struct SortShared {
  int cursors[kMaxExperts];  // First each expert's count of pairs, and then its next free slot.
  int warp_tiles[kWarp];
};

// A counting sort by one block, which has a thread for each expert.
__global__ void __launch_bounds__(kMostSortThreads) sort_kernel(const TiledPairs p) {
  await_inputs();
  int* cursors = shared<SortShared>().cursors;
  int* warp_tiles = shared<SortShared>().warp_tiles;
  const int chosen = static_cast<int>(p.routing.chosen);
  const auto for_each_pair = [&](const auto& use) {
    constexpr int kAhead = 4;
    for (int first = thread_id(); first < p.rows * chosen; first += kAhead * thread_count()) {
      int experts[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int pair = first + i * thread_count();
        const bool real =
            pair < p.rows * chosen && (p.row_runs == nullptr || p.row_runs[pair / chosen] != kPaddingRow);
        experts[i] = real ? p.routing.choices[pair].expert : -1;
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (experts[i] >= 0) use(first + i * thread_count(), experts[i]);
      }
    }
  };
  cursors[thread_id()] = 0;
  __syncthreads();
  for_each_pair([&](int, int expert) { atomicAdd(&cursors[expert], 1); });
  __syncthreads();

  const int count = cursors[thread_id()];
  const int own_tiles = (count + p.tile_slots - 1) / p.tile_slots;
  int end = own_tiles;
  for (int offset = 1; offset < kWarp; offset *= 2) {
    const int before = __shfl_up_sync(kAllLanes, end, offset);
    if (lane_id() >= offset) end += before;
  }
  if (lane_id() == kWarp - 1) warp_tiles[warp_id()] = end;
  __syncthreads();
  int used_tiles = 0;
  for (int warp = 0; warp < thread_count() / kWarp; ++warp) {
    if (warp == warp_id()) end += used_tiles;
    used_tiles += warp_tiles[warp];
  }
  const int first_tile = end - own_tiles;
  cursors[thread_id()] = first_tile * p.tile_slots;
  for (int i = 0; i < own_tiles; ++i)
    p.tiles[first_tile + i] = {thread_id(), min(p.tile_slots, count - i * p.tile_slots)};
  for (int tile = used_tiles + thread_id(); tile < p.tile_count; tile += thread_count()) p.tiles[tile] = {};
  __syncthreads();
  for_each_pair([&](int pair, int expert) { p.pairs[atomicAdd(&cursors[expert], 1)] = pair; });
}

constexpr int kRowThreads = 128;

Grid vector_per_thread(const Matrix& out) {
  const int64_t vectors = ceil_div(out.cols, kVector);
  const int64_t threads = threads_for(vectors, kRowThreads);
  return {.x = out.rows, .y = ceil_div(vectors, threads), .threads = threads};
}

__device__ __forceinline__ int64_t own_column() {
  return (int64_t{blockIdx.y} * thread_count() + thread_id()) * kVector;
}

struct OrderParams {
  Matrix in;
  int pairs_per_input;
  const ExpertChoice* choices;
  const int32_t* orders;
  Matrix out;
};

__global__ void __launch_bounds__(kRowThreads) order_kernel(const OrderParams p) {
  await_inputs();
  const int pair = static_cast<int>(blockIdx.x);
  const int64_t col = own_column();
  if (col >= p.out.cols) return;
  const int32_t* sources = p.orders + p.choices[pair].expert * p.out.cols + col;
  uint32_t bits[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i)
    bits[i] = sources[i] < 0 ? 0 : fetch1(p.in, pair / p.pairs_per_input, sources[i]);
  Floats v;
#pragma unroll
  for (int i = 0; i < kVector; ++i) v[i] = widen(bits[i], p.in.dtype);
  store8(p.out, pair, col, v);
}

struct SumParams {
  Matrix results;
  Routing routing;
  bool adds_to_out;
  Matrix out;
};

__global__ void __launch_bounds__(kRowThreads) sum_kernel(const SumParams p) {
  constexpr int kAhead = 8;
  await_inputs();
  const int64_t row = blockIdx.x;
  const int64_t col = own_column();
  if (col >= p.out.cols) return;
  const int64_t end = (row + 1) * p.routing.chosen;
  Floats sum = p.adds_to_out ? load8(p.out, row, col) : Floats{};
  if (p.adds_to_out && p.routing.shared_weights != nullptr) sum = scaled(sum, p.routing.shared_weights[row]);
  for (int64_t first = row * p.routing.chosen; first < end; first += kAhead) {
    Fetched results[kAhead];
    float weights[kAhead];
#pragma unroll
    for (int a = 0; a < kAhead; ++a) {
      if (first + a >= end) break;
      results[a] = fetch8(p.results, first + a, col);
      weights[a] = p.routing.choices[first + a].weight;
    }
#pragma unroll
    for (int a = 0; a < kAhead; ++a) {
      if (first + a >= end) break;
      const Floats result = results[a].floats();
#pragma unroll
      for (int i = 0; i < kVector; ++i) sum[i] = fmaf(weights[a], result[i], sum[i]);
    }
  }
  store8(p.out, row, col, sum);
}

template <int kExperts, int kRows>
void launch_logits(const Queue& queue, router::Params p) {
  p.warps_across = kExperts > 1 && p.weight_rows > kExperts ? 2 : 1;
  const int64_t warps = ceil_div(p.logits.rows, kRows) * p.warps_across;
  const int64_t block_warps = std::min<int64_t>(warps, router::kMostLogitWarps);
  launch(queue, "the router's product",
         {.x = ceil_div(warps, block_warps),
          .y = ceil_div(p.weight_rows, kExperts * p.warps_across),
          .threads = block_warps * kWarp},
         router::logits_kernel<kExperts, kRows>, p);
}

}  // namespace

void route_rows(const Queue& queue, const RouteArgs& args, float* logits) {
  const int64_t rows = args.in.rows;
  const int64_t stride = logits_per_row(args.routing.experts);
  const router::Params params{
      args,
      static_cast<int>(args.routing.experts + (args.routing.shared_weights != nullptr ? 1 : 0)),
      {reinterpret_cast<std::byte*>(logits), DType::F32, rows, stride, stride}};
  // Few rows are bound by latency, and want many warps. More are bound by loads, and want to reuse them.
  constexpr int64_t kMostRowsForSmallTiles = 32;
  (rows <= kMostRowsForSmallTiles ? launch_logits<1, 1> : launch_logits<8, 8>)(queue, params);
  launch(queue, "the choice of experts",
         {.x = rows, .threads = kWarp, .shared_bytes = router::choice_shared_bytes(args)},
         router::choose_kernel, params);
}

int64_t most_tiles(int64_t rows, int64_t experts, int64_t chosen, int64_t tile_slots) {
  // An expert's first tile takes one pair, and each further one a whole tile's.
  const int64_t reached = std::min(experts, rows * chosen);
  return std::min(reached + (rows * chosen - reached) / tile_slots, experts * ceil_div(rows, tile_slots));
}

void sort_pairs(const Queue& queue, const TiledPairs& tiled) {
  const int64_t items = std::max(tiled.routing.experts, tiled.rows * tiled.routing.chosen / 4);
  launch(queue, "the sorting of rows by expert",
         {.threads = threads_for(items, kMostSortThreads), .shared_bytes = sizeof(SortShared)}, sort_kernel,
         tiled);
}

void order_pair_inputs(const Queue& queue, const Matrix& in, int64_t pairs_per_input, const Routing& routing,
                       const int32_t* orders, const Matrix& out) {
  launch(queue, "the ordering of experts' inputs", vector_per_thread(out), order_kernel,
         OrderParams{in, static_cast<int>(pairs_per_input), routing.choices, orders, out});
}

void sum_pairs(const Queue& queue, const Matrix& results, const Routing& routing, bool adds_to_out,
               const Matrix& out) {
  launch(queue, "the sum over experts", vector_per_thread(out), sum_kernel,
         SumParams{results, routing, adds_to_out, out});
}

}  // namespace lockstep::cuda
