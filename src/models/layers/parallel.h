#pragma once

#include "models/layers/attention.h"
#include "models/layers/mlp.h"

namespace lockstep {

// Attention and an MLP side by side, as one block: they share one output product, and so one all-reduce.
// If `mlp_norm` is absent they share their norm and their input product too; the MLP then has no gate.
std::unique_ptr<LayerBlock> build_parallel(Builder& builder, const AttentionSpec& attention,
                                           const Affine& mlp_norm, const MlpSpec& mlp);

}  // namespace lockstep
