#pragma once

#include "backend/cuda/kernels/experts.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/vectors.h"

// How a block of an ExpertProduct finds its work: one tile of pairs, and the run of weight rows blockIdx.y.
namespace lockstep::cuda {

// Blocks start in the order of their x, y and z. So neighbouring tiles, which often have one expert, read a
// run of its weights at about the same time, and the inputs of such a band of tiles stay in L2 for all the
// runs.
inline Grid expert_grid(const TiledPairs& tiled, int64_t row_runs, int64_t threads, int64_t shared_bytes) {
  constexpr int64_t kBandTiles = 8;
  const int64_t bands = ceil_div(tiled.tile_count, kBandTiles);
  return {ceil_div(tiled.tile_count, bands), row_runs, bands, threads, shared_bytes};
}

inline constexpr int kNoPair = -1;

// Fills `pairs`, in shared memory, with each slot's pair or kNoPair. The block has kSlots threads or more,
// and all of them call this. It has nothing to do if the tile has no slots.
template <int kSlots>
__device__ __forceinline__ ExpertTile find_tile(const TiledPairs& t, int* pairs) {
  const int index = static_cast<int>(blockIdx.z * gridDim.x + blockIdx.x);
  if (index >= t.tile_count) return {};
  const int slot = thread_id();
  if (kSlots > kNarrowExpertSlots || t.tiles != nullptr) {
    const int pair = slot < kSlots ? t.pairs[index * kSlots + slot] : kNoPair;
    const ExpertTile tile = t.tiles[index];
    if (slot < kSlots) pairs[slot] = slot < tile.slots ? pair : kNoPair;
    __syncthreads();
    return tile;
  }
  const int chosen = static_cast<int>(t.routing.chosen);
  const int expert = t.routing.choices[index].expert;
  if (slot < kSlots) pairs[slot] = kNoPair;
  __syncthreads();
#pragma unroll 1
  for (int pair = thread_id(); pair < t.tile_count; pair += thread_count()) {
    const int row = pair / chosen;
    const bool padding = t.row_runs != nullptr && t.row_runs[row] == kPaddingRow;
    if (t.routing.choices[pair].expert == expert && !padding) pairs[row] = pair;
  }
  __syncthreads();
  int first = kNoPair;
#pragma unroll
  for (int row = kSlots - 1; row >= 0; --row) first = pairs[row] != kNoPair ? pairs[row] : first;
  return {expert, first == index ? t.rows : 0};
}

// Null for kNoPair.
template <class T>
__device__ __forceinline__ const T* inputs_of(const ExpertProduct& p, int pair) {
  return pair == kNoPair ? nullptr : element<T>(p.in, pair / p.pairs_per_input, 0);
}

__device__ __forceinline__ Weights weights_of(const ExpertProduct& p, int expert) {
  Weights w = p.weights;
  w.values += expert * p.stride;
  w.scales += expert * p.stride;
  w.zeros += expert * p.stride;
  return w;
}

__device__ __forceinline__ Epilogue epilogue_of(const ExpertProduct& p, int expert) {
  Epilogue e = p.epilogue;
  if (e.bias != nullptr) e.bias += int64_t{expert} * p.weights.rows;
  return e;
}

}  // namespace lockstep::cuda
