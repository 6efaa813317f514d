#pragma once

#include "backend/backend.h"
#include "models/weights.h"

namespace lockstep {

// Fills the weights' device memory from tensors named by Source::name(), holding a few megabytes at a time.
void load_weights(Backend& backend, const std::vector<Weight>& weights, const TensorMap& sources);

// Fills the weights with random values, scaled to keep activations near 1. Matrices differ by `rank`; biases,
// norms and other Weight::floats do not, since ranks may hold copies of the same one.
void randomize_weights(Backend& backend, const std::vector<Weight>& weights, int rank);

}  // namespace lockstep
