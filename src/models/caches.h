#pragma once

#include <array>

#include "backend/ops.h"
#include "core/units.h"

namespace lockstep {

// What a layer remembers of a sequence. The layers that ask for one kind form a cache group, whose unit is a
// block: one page, or one state slot, with a share for each of those layers.
enum class CacheKind {
  Pages,   // Keys and values: a page for every kPageTokens tokens.
  Window,  // Such pages, but only for the tokens that the model's sliding window still covers.
  Slots,   // Recurrent state: one slot, however long the sequence.
};
inline constexpr std::array kCacheKinds = {CacheKind::Pages, CacheKind::Window, CacheKind::Slots};

// The most pages that the window of one token touches.
constexpr int64_t window_pages(int64_t window) { return ceil_div(window - 1, kPageTokens) + 1; }

template <class Value>
struct PerCache {
  Value& operator[](CacheKind kind) { return values[static_cast<size_t>(kind)]; }
  const Value& operator[](CacheKind kind) const { return values[static_cast<size_t>(kind)]; }

  std::array<Value, kCacheKinds.size()> values{};
};

// Each group's memory: block i is at base + i * stride.
using Caches = PerCache<CacheView>;

// Where one layer's share begins within each block of its group.
struct CacheShare {
  CacheKind kind = CacheKind::Pages;
  int64_t offset = 0;

  CacheView within(const Caches& caches) const { return {caches[kind].base + offset, caches[kind].stride}; }
};

}  // namespace lockstep
