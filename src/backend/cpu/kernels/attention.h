#pragma once

#include "backend/cpu/kernels/attention_products.h"

// Queries that read one KV head are taken up to kQueryTile at a time. Each score is summed over its
// dimensions in order, and each output over its positions in order, so a query's result does not depend on
// the others in its tile.
namespace lockstep::cpu::LOCKSTEP_PATH {

// One query of a tile. Its positions count as the tile's HeadCache does.
struct Query {
  float* head;
  Range keys;
  const float* key_bias;  // Null, or its head's.
  const float* sink;      // Likewise.
};

// Turns a query's scores, which are in units of ln 2, into weights, and returns their sum.
template <DType Type>
float exponentiate(float* all_scores, const Query& query, float cap) {
  float* scores = all_scores + query.keys.begin;
  const int64_t length = query.keys.size();
  for (int64_t i = 0; cap > 0 && i < length; i += kLanes)
    store_up_to(scores + i, soft_cap(load_up_to(scores + i, length - i), cap * kLog2E), length - i);
  if (query.key_bias != nullptr) {
    const float* biases = query.key_bias + query.keys.begin;
    for (int64_t i = 0; i < length; i += kLanes) {
      const Floats bias = load_up_to(biases + i, length - i) - biases[length - 1];
      store_up_to(scores + i, mul_add(bias, splat(kLog2E), load_up_to(scores + i, length - i)), length - i);
    }
  }
  const float sink = query.sink != nullptr ? *query.sink * kLog2E : -kInfinity;
  const float max = std::max(largest(scores, length), sink);
  Floats sum = query.sink != nullptr ? keep_up_to(exp2(splat(sink - max)), 1, 0) : Floats{};
  const auto keep = [&](int64_t i, Floats weights) {
    sum += weights;
    if constexpr (kInPairs<Type>) {
      store(reinterpret_cast<uint16_t*>(all_scores) + query.keys.begin + i, narrow_bf16(weights));
    } else {
      store_up_to(scores + i, weights, length - i);
    }
  };
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) keep(i, exp2(load(scores + i) - max));
  if (i < length) keep(i, keep_up_to(exp2(load_up_to(scores + i, length - i) - max), length - i, 0));
  return sum_of_lanes(sum);
}

// Both ends of the queries' keys ascend. Leaves each query's weighted sum of values in the tile, and its sum
// of weights in `totals`.
template <DType Type, int Queries>
void attend_tile(const HeadCache<Type>& cache, const QueryTile& tile, const Query* queries, float cap,
                 Lookahead* lookahead, float* totals) {
  score_keys<Type, Queries>(cache, tile, queries[Queries - 1].keys.end, lookahead);
  for (int q = 0; q < Queries; ++q) totals[q] = exponentiate<Type>(tile.from(q).scores, queries[q], cap);
  std::memset(tile.outputs, 0, Queries * tile.head_stride * sizeof(float));

  // A query takes the keys that not all of them see by itself. Zero weights for the others would not do,
  // since a value that it must not see may be NaN.
  const auto mix_alone = [&](int q, Range keys) {
    if (keys.size() > 0) mix_values<Type, 1>(cache, tile.from(q), keys, nullptr);
  };
  const Range earliest = queries[0].keys;
  const Range latest = queries[Queries - 1].keys;
  // An end that differs among the queries moves inward, so as not to cut a pair that one of them sees whole.
  const Range common = {
      latest.begin == earliest.begin ? latest.begin : round_up(latest.begin, cache.kTerms),
      earliest.end == latest.end ? earliest.end : earliest.end / cache.kTerms * cache.kTerms};
  if (common.size() <= 0) {
    for (int q = 0; q < Queries; ++q) mix_alone(q, queries[q].keys);
    return;
  }
  for (int q = 0; q < Queries; ++q) mix_alone(q, {queries[q].keys.begin, common.begin});
  constexpr int64_t kBlock = 4 * kPageTokens;  // A wide head takes several passes, so they stay this short.
  for (int64_t first = common.begin / kBlock * kBlock; first < common.end; first += kBlock) {
    mix_values<Type, Queries>(
        cache, tile, {std::max(first, common.begin), std::min(first + kBlock, common.end)}, lookahead);
  }
  for (int q = 0; q < Queries; ++q) mix_alone(q, {common.end, queries[q].keys.end});
}

// `rows` lie within `run`.
template <DType Type>
void attend_run(const Step& step, const AttentionArgs& args, int64_t kv_head, const Run& run, Range rows,
                Lookahead& lookahead, float* scratch) {
  const int64_t dim = args.head_dim;
  const int64_t group = args.heads / args.kv_heads;
  const int64_t head_stride = round_up(dim, kVectorPadding);
  const QueryTile tile = {scratch, scratch + kQueryTile * head_stride, scratch + 2 * kQueryTile * head_stride,
                          head_stride, round_up(position_of(step, rows.end - 1) + 1, kVectorPadding)};
  const float factor = args.scale * kLog2E;
  const int64_t tiles = ceil_div(rows.size() * group, kQueryTile);
  for (int64_t index = 0; index < tiles; ++index) {
    const Range share = split_evenly(rows.size() * group, tiles, index);
    const int64_t first = rows.begin * group + share.begin;
    const int64_t count = share.size();
    const int64_t first_page = first_visible(position_of(step, first / group), args.window) / kPageTokens;
    const int64_t origin = first_page * kPageTokens;
    const HeadCache<Type> cache(step, args, kv_head, run, first_page);
    Query queries[kQueryTile];
    float totals[kQueryTile];
    for (int64_t q = 0; q < count; ++q) {
      const int64_t row = (first + q) / group;
      const int64_t head = kv_head * group + (first + q) % group;
      const int64_t position = position_of(step, row);
      queries[q] = {floats(args.q, row) + head * dim,
                    {first_visible(position, args.window) - origin, position + 1 - origin},
                    args.key_bias == nullptr ? nullptr : args.key_bias + head * args.key_bias_stride + origin,
                    args.sinks == nullptr ? nullptr : args.sinks + head};
      if (row + kRowsAhead < rows.end)
        prefetch_range_to_write(queries[q].head + kRowsAhead * args.q.stride, dim * 4);
      float* scaled = tile.from(q).queries;
      for (int64_t i = 0; i < dim; i += kLanes)
        store(scaled + i, load_up_to(queries[q].head + i, dim - i) * factor);
      rotate(args, run, scaled, position);
      for (int64_t i = 0; kInPairs<Type> && i < dim; i += kLanes)
        store(reinterpret_cast<uint16_t*>(scaled) + i, narrow_bf16(load(scaled + i)));
    }
    Lookahead* const cold = index == 0 ? &lookahead : nullptr;
    static_assert(kQueryTile == 6);
    switch (count) {
      case 1: attend_tile<Type, 1>(cache, tile, queries, args.score_cap, cold, totals); break;
      case 2: attend_tile<Type, 2>(cache, tile, queries, args.score_cap, cold, totals); break;
      case 3: attend_tile<Type, 3>(cache, tile, queries, args.score_cap, cold, totals); break;
      case 4: attend_tile<Type, 4>(cache, tile, queries, args.score_cap, cold, totals); break;
      case 5: attend_tile<Type, 5>(cache, tile, queries, args.score_cap, cold, totals); break;
      default: attend_tile<Type, 6>(cache, tile, queries, args.score_cap, cold, totals);
    }
    for (int64_t q = 0; q < count; ++q) {
      const float inverse = 1 / totals[q];
      const float* output = tile.from(q).outputs;
      for (int64_t i = 0; i < dim; i += kLanes)
        store_up_to(queries[q].head + i, load(output + i) * inverse, dim - i);
    }
  }
}

inline void attend(const Step& step, const AttentionArgs& args, DType cache_type, int64_t kv_head, Range rows,
                   float* scratch) {
  Lookahead lookahead(step, args, cache_type, kv_head, rows);
  for (int64_t row = rows.begin; row < rows.end;) {
    const Run& run = step.runs[step.row_runs[row]];
    const Range part = {row, std::min<int64_t>(rows.end, run.first_row + run.length)};
    switch (cache_type) {
      case DType::F32: attend_run<DType::F32>(step, args, kv_head, run, part, lookahead, scratch); break;
      case DType::F16: attend_run<DType::F16>(step, args, kv_head, run, part, lookahead, scratch); break;
      case DType::BF16: attend_run<DType::BF16>(step, args, kv_head, run, part, lookahead, scratch); break;
    }
    row = part.end;
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
