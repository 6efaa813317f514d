#pragma once

#include "parallel/world.h"

namespace lockstep {

struct CoreShare {
  int threads = 1;     // One per physical core, shared fairly with the ranks that may run on the same ones.
  int own_cores = 0;   // The same, but 0 where ranks outnumber cores.
  int idle_cores = 0;  // On this host, that the launcher may use but has bound no rank to.
};

// Collective.
CoreShare share_cores(World& world);

}  // namespace lockstep
