#pragma once

#include <memory>
#include <tuple>

#include "core/shared_vector.h"
#include "engine/scheduling/block_pool.h"
#include "models/caches.h"

namespace lockstep {

// The start of a prompt, at a length where other sequences can take over its cache. A prompt has one at each
// page's end, and one just before the first token that must run to give logits.
struct Prefix {
  int32_t length = 0;
  PrefixKey key;
};

// What a sequence has in one cache group.
struct Holding {
  std::vector<int32_t> blocks;  // Its pages; or its state slot, and a copy while guesses are out.
  int32_t dropped = 0;          // The pages before blocks[0], which a window has left behind.
  int32_t next_prefix = 0;      // The index in Sequence::prefixes of the next to consider publishing.
};

// How many tokens a sequence's owner will append and have computed.
struct OutputBounds {
  int32_t fewest = 0;
  int32_t most = 0;
};

// How a sequence grows. The beams of one search share it, since they end together.
struct Growth {
  int32_t prompt = 0;
  OutputBounds output;
  int32_t noted = 0;  // The length of output that OutputLengths knows of.

  // At that length. Only then does it tell anything of where outputs stop.
  bool could_stop_early() const { return noted > output.fewest && noted < output.most; }
};

// One sample or beam, as the scheduler sees it. Its owner appends to `tokens`, and sets `index` and
// `guesses`; the rest is the scheduler's.
struct Sequence {
  SharedVector<int32_t> tokens;
  uint64_t request_id = 0;  // Lower is older, and goes first.
  int32_t index = 0;        // Among its request's samples or beams.
  // Run after `tokens` in the latest step that has it, until Scheduler::settle(). No count below includes
  // them.
  std::vector<int32_t> guesses;

  uint64_t serial = 0;
  int32_t next_output = 0;  // The first position whose logits are wanted, and in no step yet.
  int32_t batch_slots = 1;  // Its own place in the batch, and those that it holds for its forks.
  bool running = false;
  bool is_long = false;  // As in Run.

  // The tokens in its cache once the planned step has run, and before that step.
  int32_t computed = 0;
  int32_t computed_before_step = 0;
  std::vector<Prefix> prefixes;  // Shortest first. Empty without prefix reuse.
  PerCache<Holding> held;
  std::shared_ptr<Growth> growth;

  int32_t length() const { return static_cast<int32_t>(tokens.size()); }
  bool has_work() const { return next_output < length(); }

  struct Older {
    bool operator()(const Sequence* a, const Sequence* b) const {
      return std::tie(a->request_id, a->serial) < std::tie(b->request_id, b->serial);
    }
  };
};

// The tokens in the first `count` of its prefixes.
inline int32_t reused_length(const Sequence& sequence, int32_t count) {
  return count > 0 ? sequence.prefixes[count - 1].length : 0;
}

}  // namespace lockstep
