#pragma once

#include "backend/cpu/kernels/math.h"

// Queries that read one KV head are taken kQueryTile at a time. Each score is summed over its dimensions in
// order, and each output over its positions in order, so a query's result does not depend on the others in
// its tile.
namespace lockstep::cpu::LOCKSTEP_PATH {

inline constexpr int64_t kGroupWidth = kVectorGroup * kLanes;

template <DType Type>
LOCKSTEP_INLINE Floats load_cached(const std::byte* from) {
  if constexpr (Type == DType::F32) return load(from);
  return Type == DType::F16 ? widen_f16(load<Halves>(from)) : widen_bf16(load<Halves>(from));
}

template <DType Type>
LOCKSTEP_INLINE void store_cached(std::byte* to, Floats v) {
  if constexpr (Type == DType::F32) return store(to, v);
  store(to, Type == DType::F16 ? narrow_f16(v) : narrow_bf16(v));
}

inline void rotate(const AttentionArgs& args, const Run& run, float* head, int64_t position) {
  const int64_t dim = args.rotary_dim;
  if (dim == 0) return;
  const float* table = args.rotary_table_of(run) + position * dim;
  if (args.pairs == RotaryPairs::Adjacent) {
    const Floats sign = (lane_numbers() & 1) == 0 ? splat(-1) : splat(1);
    for (int64_t i = 0; i < dim; i += kLanes) {
      const Floats x = load_up_to(head + i, dim - i);
      const Floats turn = load_up_to(table + i, dim - i);
      store_up_to(head + i, mul_add(x, repeat_even(turn), swap_lanes<1>(x) * repeat_odd(turn) * sign),
                  dim - i);
    }
    return;
  }
  const int64_t half = dim / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const Floats first = load_up_to(table + 2 * i, dim - 2 * i);
    const Floats second = load_up_to(table + 2 * i + kLanes, dim - 2 * i - kLanes);
    const Floats cos = even_lanes(first, second);
    const Floats sin = odd_lanes(first, second);
    const Floats a = load_up_to(head + i, half - i);
    const Floats b = load_up_to(head + half + i, half - i);
    store_up_to(head + i, mul_add(a, cos, -(b * sin)), half - i);
    store_up_to(head + half + i, mul_add(b, cos, a * sin), half - i);
  }
}

// One KV head's keys and values, for one sequence. Its positions count from the start of page `first_page`.
template <DType Type>
struct HeadCache {
  static constexpr int64_t kSize = size_of(Type);
  static constexpr int64_t kKeyStride = kPageTokens * kSize;  // From one dimension of a key to the next.

  HeadCache(const Step& step, const AttentionArgs& args, int64_t kv_head, const Run& run, int64_t first_page)
      : base(args.cache.base + kv_head * head_page_bytes(args.head_dim, Type)),
        page_stride(args.cache.stride),
        pages(step.pages + (args.first_page_of(run) + first_page)),
        head_dim(args.head_dim),
        value_stride(cache_dims(args.head_dim) * kSize) {}

  std::byte* page(uint64_t position) const { return base + pages[position / kPageTokens] * page_stride; }
  std::byte* key(uint64_t position) const { return page(position) + position % kPageTokens * kSize; }
  std::byte* value(uint64_t position) const {
    return page(position) + (kPageTokens + position % kPageTokens) * value_stride;
  }

  std::byte* base;
  int64_t page_stride;
  const int32_t* pages;
  int64_t head_dim;
  int64_t value_stride;
};

template <DType Type>
void store_rows(const Step& step, const AttentionArgs& args, int64_t kv_head, Range rows) {
  using Cache = HeadCache<Type>;
  const int64_t dim = args.head_dim;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Run& run = step.runs[step.row_runs[row]];
    const int64_t position = position_of(step, row);
    const Cache page(step, args, kv_head, run, position / kPageTokens);
    float* k = floats(args.k, row) + kv_head * dim;
    const float* v = floats(args.v, row) + kv_head * dim;
    std::byte* key = page.key(position % kPageTokens);
    std::byte* value = page.value(position % kPageTokens);
    // Stores wait for their lines one after another; these fetches overlap.
    if (position % kPageTokens == 0 || row == rows.begin || step.row_runs[row] != step.row_runs[row - 1]) {
      prefetch_range(page.page(0), dim * Cache::kKeyStride);
      prefetch_range(value, page.value_stride);
    }
    rotate(args, run, k, position);
    for (int64_t i = 0; i < dim; i += kLanes) {
      store_cached<Type>(value + i * Cache::kSize, load_up_to(v + i, dim - i));
      std::byte lanes[sizeof(Floats)];
      store_cached<Type>(lanes, load_up_to(k + i, dim - i));
      for (int64_t lane = 0; lane < std::min(kLanes, dim - i); ++lane) {
        std::memcpy(key + (i + lane) * Cache::kKeyStride, lanes + lane * Cache::kSize, Cache::kSize);
      }
    }
  }
}

inline void store_keys_and_values(const Step& step, const AttentionArgs& args, DType cache_type,
                                  int64_t kv_head, Range rows) {
  if (cache_type == DType::F32) return store_rows<DType::F32>(step, args, kv_head, rows);
  if (cache_type == DType::F16) return store_rows<DType::F16>(step, args, kv_head, rows);
  store_rows<DType::BF16>(step, args, kv_head, rows);
}

// Scratch memory, with one row of each array for each query.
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

// Fetches pages from main memory a little before they are needed, in the order that they are read in: a
// sequence's keys, its values, and then the next sequence's keys.
class Lookahead {
 public:
  Lookahead(const Step& step, const AttentionArgs& args, DType type, int64_t kv_head, Range rows)
      : step_(step),
        args_(args),
        base_(args.cache.base + kv_head * head_page_bytes(args.head_dim, type)),
        page_stride_(args.cache.stride),
        half_bytes_(head_page_bytes(args.head_dim, type) / 2),
        row_(rows.begin),
        end_row_(rows.end) {
    advance(kVectorGroup * half_bytes_);
  }

  LOCKSTEP_INLINE void advance(int64_t bytes) {
    while (bytes > 0 && (left_ > 0 || next_half())) {
      const int64_t now = std::min(bytes, left_);
      prefetch_range(at_, now);
      at_ += now;
      left_ -= now;
      bytes -= now;
    }
  }

 private:
  bool next_half() {
    if (half_ == 2 * page_count_) {
      if (row_ >= end_row_) return false;
      const Run& run = step_.runs[step_.row_runs[row_]];
      const int64_t position = position_of(step_, row_);
      const int64_t first = first_visible(position, args_.window) / kPageTokens;
      pages_ = step_.pages + (args_.first_page_of(run) + first);
      page_count_ = position / kPageTokens + 1 - first;
      half_ = 0;
      row_ = run.first_row + run.length;
    }
    const int64_t values = half_ >= page_count_ ? 1 : 0;
    at_ = base_ + pages_[half_++ - values * page_count_] * page_stride_ + values * half_bytes_;
    left_ = half_bytes_;
    return true;
  }

  const Step& step_;
  const AttentionArgs& args_;
  const std::byte* base_;
  int64_t page_stride_;
  int64_t half_bytes_;
  int64_t row_;
  int64_t end_row_;
  const int32_t* pages_ = nullptr;
  int64_t page_count_ = 0;
  int64_t half_ = 0;
  const std::byte* at_ = nullptr;
  int64_t left_ = 0;
};

// Scores past `length` are arbitrary. `lookahead` is null once the pages are in cache.
template <DType Type, int Queries>
void score_keys(const HeadCache<Type> cache, const QueryTile tile, int64_t length, Lookahead* lookahead) {
  const int64_t last = (length - 1) / kLanes * kLanes;
  for (int64_t first = 0; first < length; first += kGroupWidth) {
    const std::byte* keys[kVectorGroup];
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectorGroup; ++v) keys[v] = cache.key(std::min(first + v * kLanes, last));
    const int64_t dim_bytes = std::min(kGroupWidth, round_up(length, kPageTokens) - first) * cache.kSize;
    Floats sums[Queries][kVectorGroup] = {};
    for (int64_t dim = 0; dim < cache.head_dim;) {
      if (lookahead != nullptr) lookahead->advance(16 * dim_bytes);
      for (const int64_t end = std::min(dim + 16, cache.head_dim); dim < end; ++dim) {
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectorGroup; ++v) {
          const Floats key = load_cached<Type>(keys[v] + dim * cache.kKeyStride);
          LOCKSTEP_UNROLL
          for (int q = 0; q < Queries; ++q) {
            sums[q][v] = mul_add(key, splat(tile.queries[q * tile.head_stride + dim]), sums[q][v]);
          }
        }
      }
    }
    LOCKSTEP_UNROLL
    for (int q = 0; q < Queries; ++q) {
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectorGroup; ++v) {
        store(tile.scores + q * tile.score_stride + first + v * kLanes, sums[q][v]);
      }
    }
  }
}

// One query of a tile. Its positions count as the tile's HeadCache does.
struct Query {
  float* head;
  Range keys;
  const float* key_bias;  // Null, or its head's.
  const float* sink;      // Likewise.
};

// Turns a query's scores, which are in units of ln 2, into weights, and returns their sum.
inline float exponentiate(float* all_scores, const Query& query, float cap) {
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
  for (int64_t i = 0; i < length; i += kLanes) {
    const Floats weight = keep_up_to(exp2(load_up_to(scores + i, length - i) - max), length - i, 0);
    store_up_to(scores + i, weight, length - i);
    sum += weight;
  }
  return sum_of_lanes(sum);
}

// Adds to the outputs.
template <DType Type, int Queries>
void mix_values(const HeadCache<Type> cache, const QueryTile tile, Range positions, Lookahead* lookahead) {
  const int64_t last = (cache.head_dim - 1) / kLanes * kLanes;
  for (int64_t first = 0; first < cache.head_dim; first += kGroupWidth) {
    int64_t offsets[kVectorGroup];
    Floats sums[Queries][kVectorGroup];
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectorGroup; ++v) {
      offsets[v] = std::min(first + v * kLanes, last) * cache.kSize;
      LOCKSTEP_UNROLL
      for (int q = 0; q < Queries; ++q) {
        sums[q][v] = load(tile.outputs + q * tile.head_stride + first + v * kLanes);
      }
    }
    for (int64_t position = positions.begin; position < positions.end;) {
      if (lookahead != nullptr) {
        lookahead->advance(kPageTokens *
                           std::min(kGroupWidth * cache.kSize, cache.value_stride - first * cache.kSize));
      }
      const std::byte* values = cache.value(position);
      const int64_t end = std::min(positions.end, round_up(position + 1, kPageTokens));
      for (; position < end; ++position, values += cache.value_stride) {
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectorGroup; ++v) {
          const Floats value = load_cached<Type>(values + offsets[v]);
          LOCKSTEP_UNROLL
          for (int q = 0; q < Queries; ++q) {
            sums[q][v] = mul_add(value, splat(tile.scores[q * tile.score_stride + position]), sums[q][v]);
          }
        }
      }
    }
    LOCKSTEP_UNROLL
    for (int q = 0; q < Queries; ++q) {
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectorGroup; ++v) {
        store(tile.outputs + q * tile.head_stride + first + v * kLanes, sums[q][v]);
      }
    }
  }
}

// Both ends of the queries' keys ascend. Leaves each query's weighted sum of values in the tile, and its sum
// of weights in `totals`.
template <DType Type, int Queries>
void attend_tile(const HeadCache<Type>& cache, const QueryTile& tile, const Query* queries, float cap,
                 Lookahead* lookahead, float* totals) {
  score_keys<Type, Queries>(cache, tile, queries[Queries - 1].keys.end, lookahead);
  for (int q = 0; q < Queries; ++q) totals[q] = exponentiate(tile.from(q).scores, queries[q], cap);
  std::memset(tile.outputs, 0, Queries * tile.head_stride * sizeof(float));

  // A query takes the keys that not all of them see by itself. Zero weights for the others would not do,
  // since a value that it must not see may be NaN.
  const auto mix_alone = [&](int q, Range keys) {
    if (keys.size() > 0) mix_values<Type, 1>(cache, tile.from(q), keys, nullptr);
  };
  const Range common = {queries[Queries - 1].keys.begin, queries[0].keys.end};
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
  for (int64_t first = rows.begin * group; first < rows.end * group; first += kQueryTile) {
    const int64_t count = std::min(kQueryTile, rows.end * group - first);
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
      float* scaled = tile.from(q).queries;
      for (int64_t i = 0; i < dim; i += kLanes)
        store(scaled + i, load_up_to(queries[q].head + i, dim - i) * factor);
      rotate(args, run, scaled, position);
    }
    Lookahead* const cold = first == rows.begin * group ? &lookahead : nullptr;
    static_assert(kQueryTile == 4);
    switch (count) {
      case 1: attend_tile<Type, 1>(cache, tile, queries, args.score_cap, cold, totals); break;
      case 2: attend_tile<Type, 2>(cache, tile, queries, args.score_cap, cold, totals); break;
      case 3: attend_tile<Type, 3>(cache, tile, queries, args.score_cap, cold, totals); break;
      default: attend_tile<Type, 4>(cache, tile, queries, args.score_cap, cold, totals);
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
