#pragma once

#include "backend/cpu/kernels/attention_cache.h"

// Attention's two products, for a tile of queries: with the keys, and of their weights with the values.
namespace lockstep::cpu::LOCKSTEP_PATH {

inline constexpr int64_t kGroupWidth = kVectorGroup * kLanes;

// Scratch memory, with one row of each array for each query. With a cache in pairs, a row's queries and
// weights are rounded to bf16 in place, and fill its first half.
struct QueryTile {
  float* queries;
  float* outputs;
  float* scores;
  int64_t head_stride;
  int64_t score_stride;

  QueryTile from(int64_t query) const {
    return {queries + query * head_stride, outputs + query * head_stride, scores + query * score_stride,
            head_stride, score_stride};
  }
};

// sums[q][v] += cached[v] * the word at factors[q * stride], where only the bits in `mask` count.
template <DType Type, int Queries>
LOCKSTEP_INLINE void add_products(Floats (&sums)[Queries][kVectorGroup],
                                  const std::byte* const (&cached)[kVectorGroup], int64_t offset,
                                  const float* factors, int64_t stride, uint32_t mask = UINT32_MAX) {
  Ints operands[kVectorGroup];
  LOCKSTEP_UNROLL
  for (int v = 0; v < kVectorGroup; ++v)
    operands[v] = as<Ints>(as<Words>(load_cached<Type>(cached[v] + offset)) & mask);
  LOCKSTEP_UNROLL
  for (int q = 0; q < Queries; ++q) {
    const auto factor = as<Ints>(as<Words>(splat_word(factors + q * stride)) & mask);
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectorGroup; ++v) {
      if constexpr (kInPairs<Type>) {
        sums[q][v] = dot_bf16(sums[q][v], operands[v], factor);
      } else {
        sums[q][v] = mul_add(as<Floats>(operands[v]), as<Floats>(factor), sums[q][v]);
      }
    }
  }
}

template <int Queries>
LOCKSTEP_INLINE void store_group(float* to, int64_t stride, const Floats (&sums)[Queries][kVectorGroup]) {
  LOCKSTEP_UNROLL
  for (int q = 0; q < Queries; ++q) {
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectorGroup; ++v) store(to + q * stride + v * kLanes, sums[q][v]);
  }
}

// Scores past `length` are arbitrary. `lookahead` is null once the pages are in cache.
template <DType Type, int Queries>
void score_keys(const HeadCache<Type> cache, const QueryTile tile, int64_t length, Lookahead* lookahead) {
  constexpr int64_t kLanesPerFetch = 16 / cache.kTerms;
  const int64_t last = (length - 1) / kLanes * kLanes;
  const int64_t lanes = ceil_div(cache.head_dim, cache.kTerms);
  for (int64_t first = 0; first < length; first += kGroupWidth) {
    const std::byte* keys[kVectorGroup];
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectorGroup; ++v) keys[v] = cache.key(std::min(first + v * kLanes, last));
    const int64_t dim_bytes = std::min(kGroupWidth, round_up(length, kPageTokens) - first) * cache.kSize;
    Floats sums[Queries][kVectorGroup] = {};
    for (int64_t lane = 0; lane < lanes;) {
      if (lookahead != nullptr) lookahead->advance(16 * dim_bytes);
      for (const int64_t end = lookahead != nullptr ? std::min(lane + kLanesPerFetch, lanes) : lanes;
           lane < end; ++lane)
        add_products<Type>(sums, keys, lane * cache.kKeyStride, tile.queries + lane, tile.head_stride);
    }
    store_group(tile.scores + first, tile.score_stride, sums);
  }
}

// Adds to the outputs. Where `positions` cut a pair, its other value is masked out, since that may be NaN. So
// for a result that does not depend on the tile, a query must get each of its pairs in one call.
template <DType Type, int Queries>
void mix_values(const HeadCache<Type> cache, const QueryTile tile, Range positions, Lookahead* lookahead) {
  constexpr int64_t kTerms = cache.kTerms;
  const int64_t last = (cache.head_dim - 1) / kLanes * kLanes;
  const int64_t whole_end = positions.end / kTerms * kTerms;
  for (int64_t first = 0; first < cache.head_dim; first += kGroupWidth) {
    const std::byte* columns[kVectorGroup];
    Floats sums[Queries][kVectorGroup];
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectorGroup; ++v) {
      columns[v] = cache.base + std::min(first + v * kLanes, last) * cache.kLaneBytes;
      LOCKSTEP_UNROLL
      for (int q = 0; q < Queries; ++q) {
        sums[q][v] = load(tile.outputs + q * tile.head_stride + first + v * kLanes);
      }
    }
    int64_t position = positions.begin;
    if (position % kTerms != 0) {
      add_products<Type>(sums, columns, cache.value(position) - cache.base, tile.scores + position / kTerms,
                         tile.score_stride, 0xffff0000);
      ++position;
    }
    while (position < whole_end) {
      if (lookahead != nullptr) {
        lookahead->advance(kPageTokens *
                           std::min(kGroupWidth * cache.kSize, cache.value_stride - first * cache.kSize));
      }
      int64_t offset = cache.value(position) - cache.base;
      const float* weights = tile.scores + position / kTerms;
      const int64_t end = std::min(whole_end, round_up(position + 1, kPageTokens));
      for (; position < end; position += kTerms, offset += kTerms * cache.value_stride, ++weights)
        add_products<Type>(sums, columns, offset, weights, tile.score_stride);
    }
    if (kInPairs<Type> && position < positions.end) {
      add_products<Type>(sums, columns, cache.value(position) - cache.base, tile.scores + position / kTerms,
                         tile.score_stride, 0x0000ffff);
    }
    store_group(tile.outputs + first, tile.head_stride, sums);
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
