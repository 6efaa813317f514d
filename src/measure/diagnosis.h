#pragma once

#include <functional>

#include "engine/run_options.h"
#include "parallel/world.h"

namespace lockstep {

// Collective. Tells, on rank 0, what this machine offers and how a run with these options would use it. On a
// GPU it runs the GPU check afresh, for the model or else for test models, and throws if anything fails it.
void diagnose(World& world, const RunOptions& options, const std::function<void(std::string_view)>& print);

}  // namespace lockstep
