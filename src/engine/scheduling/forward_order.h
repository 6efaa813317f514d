#pragma once

#include "backend/step.h"
#include "models/caches.h"

namespace lockstep {

struct BlockCopy {
  CacheKind kind = CacheKind::Pages;
  int32_t from = 0;
  int32_t to = 0;
};

// All that a rank needs to run one forward pass.
struct ForwardOrder {
  std::vector<BlockCopy> copies;  // Made in order, before the batch runs.
  Batch batch;
};

}  // namespace lockstep
