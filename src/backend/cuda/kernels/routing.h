#pragma once

#include "backend/cuda/kernels/queue.h"
#include "backend/ops.h"

// Which experts a row goes to, and the way there and back. A *pair* is a row with one of its choices, and is
// numbered row * chosen + choice, as in Routing::choices.
namespace lockstep::cuda {

// Each row's logits: those of the experts, and then the shared expert's, if any.
constexpr int64_t logits_per_row(int64_t experts) { return experts + 1; }

// `logits` is scratch. A row's bits depend on nothing but that row and the weights.
void route_rows(const Queue& queue, const RouteArgs& args, float* logits);

// Pairs that go to one expert, and that one block multiplies together.
struct alignas(8) ExpertTile {
  int32_t expert = 0;
  int32_t slots = 0;  // How many are in use, from the first. 0 for a tile that the step does not need.
};

// A step's pairs, cut into tiles. Only the contents of the arrays depend on the routing.
struct TiledPairs {
  Routing routing;
  int rows = 0;
  const int32_t* row_runs = nullptr;  // Optional, as in Step. Rows of padding then go to no expert.
  int tile_slots = 0;
  int tile_count = 0;
  // Both are null if the pairs are not sorted. There is then a tile for each pair and a slot for each row,
  // and the tile of an expert's first pair serves them all.
  ExpertTile* tiles = nullptr;  // [tile_count]
  int32_t* pairs = nullptr;     // [tile_count, tile_slots]
};

// The most tiles that any routing makes.
int64_t most_tiles(int64_t rows, int64_t experts, int64_t chosen, int64_t tile_slots);

// Fills the two arrays. The order of an expert's pairs varies from run to run, which changes no result.
void sort_pairs(const Queue& queue, const TiledPairs& tiled);

// out[pair] = in[pair / pairs_per_input], in its expert's order. `orders` is [experts, out.cols], each as
// PackedMatrix::input_order.
void order_pair_inputs(const Queue& queue, const Matrix& in, int64_t pairs_per_input, const Routing& routing,
                       const int32_t* orders, const Matrix& out);

// The weighted sum of MixExpertsArgs, from a row of `results` for each pair.
void sum_pairs(const Queue& queue, const Matrix& results, const Routing& routing, bool adds_to_out,
               const Matrix& out);

}  // namespace lockstep::cuda
