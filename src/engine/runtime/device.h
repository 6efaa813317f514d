#pragma once

#include "engine/run_options.h"
#include "parallel/world.h"

namespace lockstep {

// Collective. Makes this rank's back end, of the same kind and dtype on all ranks, and says which and why.
std::unique_ptr<Backend> open_device(World& world, const RunOptions& options, DType native_dtype);

}  // namespace lockstep
