#pragma once

#include <functional>

#include "engine/run_options.h"
#include "parallel/world.h"

namespace lockstep {

// `lockstep doctor`. Collective. Prints, on rank 0, what this machine offers and how a run with these options
// would use it. On a GPU it also checks the kernels against the CPU's, ignoring any saved result, with the
// model or else with small test models. Throws if a kernel fails.
void diagnose(World& world, const RunOptions& options, const std::function<void(std::string_view)>& print);

}  // namespace lockstep
