#pragma once

#include "backend/cuda/kernels/linear.h"
#include "backend/cuda/kernels/routing.h"

namespace lockstep::cuda {

// The slots in a tile of each kernel. Those that stream the weights are the GEMV, and give the same bits as
// each other. The tiled one needs sm_80.
inline constexpr int kFp32ExpertSlots = 4;
inline constexpr int kNarrowExpertSlots = 8;
inline constexpr int kWideExpertSlots = 32;
inline constexpr int kTiledExpertSlots = 128;

// epilogue.out[pair] = the epilogue of in[pair / pairs_per_input] times the matrix of the pair's expert.
struct ExpertProduct {
  Matrix in;  // Its rows are whole, aligned vectors of eight.
  int pairs_per_input = 1;
  TiledPairs tiled;
  Weights weights;     // The first expert's.
  int64_t stride = 0;  // As in ExpertMatrices.
  Epilogue epilogue;   // Its bias is [experts, weights.rows].
};

// By the kernel that has product.tiled.tile_slots, which is kFp32ExpertSlots in fp32 and only then.
void multiply_by_experts(const Queue& queue, const ExpertProduct& product);

}  // namespace lockstep::cuda
