#pragma once

#include "models/layers/mlp.h"

namespace lockstep {

// A mixture of experts. Every rank routes every token, and holds a share of each expert's width, so the block
// needs one all-reduce, as an MLP does.
struct ExpertsSpec {
  static constexpr const char* kNumber = "#";  // Stands for an expert's number in the names of its tensors.

  int64_t count = 0;
  int64_t chosen = 0;
  RouteArgs rule;  // Only its options.
  Affine router;
  Source choice_bias;  // Optional.
  MlpSpec each;
  float cap = 0;  // As LinearArgs::cap.
  // Optional: an MLP that every token passes through too.
  std::optional<MlpSpec> shared;
  Source shared_gate;  // Optional, [1, the model's width]: the sigmoid of its product weights `shared`.
  // Optional, both or neither, and without shared_gate: the routed experts work in a narrower space, between
  // these two products.
  Affine to_latent;
  Affine from_latent;

  MlpSpec expert(int64_t number) const;
  BlockFacts facts() const;
  std::unique_ptr<LayerBlock> build(Builder& builder) const;
};

}  // namespace lockstep
