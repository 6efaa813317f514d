#pragma once

#include "backend/backend.h"
#include "models/weights.h"

namespace lockstep {

// Fills the weights' device memory from tensors named by Source::name(), holding a few megabytes at a time.
void load_weights(Backend& backend, const std::vector<Weight>& weights, const TensorMap& sources);

// Values that keep activations near 1. fp32 weights, which ranks may share, do not depend on `rank`.
void randomize_weights(Backend& backend, const std::vector<Weight>& weights, int rank);

}  // namespace lockstep
