#pragma once

#include <tuple>

#include "engine/block_pool.h"
#include "engine/request.h"
#include "engine/shared_vector.h"

namespace lockstep {

// A point in a prompt at which its cache can be shared: each page's end, and just before the last token,
// which must run to give logits.
struct Boundary {
  int32_t length = 0;
  PrefixKey key;
};

// One sample or beam, as the scheduler sees it. Its owner appends to `tokens`; the rest is the scheduler's.
// It has work while next_output < tokens.size().
struct Sequence {
  SharedVector<int32_t> tokens;
  uint64_t request = 0;  // Lower is older, and goes first.
  int32_t lane = 0;      // The owner's name for it.

  uint64_t serial = 0;
  int32_t next_output = 0;  // Logits are wanted from this position on.
  int32_t seats = 1;        // Places in the batch: its own, and those held for its forks.
  bool running = false;

  // The tokens whose keys and values, or state, the steps planned so far leave in `blocks`; and the same
  // without the step being planned.
  int32_t computed = 0;
  int32_t settled = 0;
  std::vector<int32_t> blocks;  // Its pages, or its one slot.
  std::vector<Boundary> boundaries;
  int32_t offered = 0;  // How many boundaries have been offered to the prefix cache.

  int32_t length() const { return static_cast<int32_t>(tokens.size()); }
  bool has_work() const { return next_output < length(); }

  struct Older {
    bool operator()(const Sequence* a, const Sequence* b) const {
      return std::tie(a->request, a->serial) < std::tie(b->request, b->serial);
    }
  };
};

}  // namespace lockstep
