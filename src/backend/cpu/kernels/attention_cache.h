#pragma once

#include "backend/cpu/kernels/math.h"

// Where keys and values lie in pages, how they get there, and how they are fetched.
namespace lockstep::cpu::LOCKSTEP_PATH {

// A head's rows lie far apart, and often in another core's cache, so they are fetched this many ahead.
inline constexpr int64_t kRowsAhead = 4;

// A bf16 dot product takes two terms of a sum from each 32-bit word. So its keys are stored as
// [dims / 2][kPageTokens][2], and its values as [kPageTokens / 2][dims][2].
template <DType Type>
inline constexpr bool kInPairs = kBf16Dot && Type == DType::BF16;

template <DType Type>
LOCKSTEP_INLINE Floats load_cached(const std::byte* from) {
  if constexpr (Type == DType::F32 || kInPairs<Type>) return load(from);  // Pairs stay as they are.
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
  static constexpr int64_t kTerms = kInPairs<Type> ? 2 : 1;  // What one lane holds of a sum.
  static constexpr int64_t kLaneBytes = kTerms * kSize;
  static constexpr int64_t kKeyStride = kPageTokens * kLaneBytes;  // From one lane of a key to its next.

  HeadCache(const Step& step, const AttentionArgs& args, int64_t kv_head, const Run& run, int64_t first_page)
      : base(args.cache.base + kv_head * head_page_bytes(args.head_dim, Type)),
        page_stride(args.cache.stride),
        pages(step.pages + (args.first_page_of(run) + first_page)),
        head_dim(args.head_dim),
        value_stride(cache_dims(args.head_dim) * kSize) {}

  std::byte* page(uint64_t position) const { return base + pages[position / kPageTokens] * page_stride; }
  std::byte* key(uint64_t position) const { return page(position) + position % kPageTokens * kLaneBytes; }
  // Or the pair of values that it is one of.
  std::byte* value(uint64_t position) const {
    return page(position) + (kPageTokens + position % kPageTokens / kTerms * kTerms) * value_stride;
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
  const int64_t group_cols = args.heads / args.kv_heads * dim;
  // In a decode step, the queries are wanted next.
  prefetch_range_to_write(floats(args.q, rows.begin) + kv_head * group_cols, group_cols * 4);
  prefetch_range(floats(args.v, rows.begin) + kv_head * dim, dim * 4);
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
      prefetch_range_to_write(page.page(0), kPageTokens * page.value_stride);
      prefetch_range_to_write(value, Cache::kTerms * page.value_stride);
    }
    if (row + kRowsAhead < rows.end) {
      prefetch_range_to_write(k + kRowsAhead * args.k.stride, dim * 4);
      prefetch_range(v + kRowsAhead * args.v.stride, dim * 4);
    }
    rotate(args, run, k, position);
    for (int64_t i = 0; i < dim; i += kLanes) {
      if constexpr (kInPairs<Type>) {
        store_in_pairs(value + i * Cache::kLaneBytes, narrow_bf16(load_up_to(v + i, dim - i)), position % 2);
      } else {
        store_cached<Type>(value + i * Cache::kSize, load_up_to(v + i, dim - i));
      }
      std::byte lanes[sizeof(Floats)];
      store_cached<Type>(lanes, load_up_to(k + i, dim - i));
      LOCKSTEP_UNROLL
      for (int64_t j = 0; j < kLanes; j += Cache::kTerms) {  // A page has room for the zeros past `dim`.
        std::memcpy(key + (i + j) / Cache::kTerms * Cache::kKeyStride, lanes + j * Cache::kSize,
                    Cache::kLaneBytes);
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

}  // namespace lockstep::cpu::LOCKSTEP_PATH
