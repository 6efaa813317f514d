#pragma once

#include "models/layers/block.h"

namespace lockstep {

struct MlpSpec {
  int64_t width = 0;  // Between `up` and `down`.
  Activation activation = Activation::GeluTanh;
  Affine gate;  // Only if the activation is a gate.
  Affine up;
  Affine down;

  BlockFacts facts() const;
  std::unique_ptr<LayerBlock> build(Builder& builder) const;

  Range own_columns(const Builder& builder) const;  // This rank's share of `width`.
  Linear declare_up(Builder& builder) const;        // With the gate, if there is one.
};

}  // namespace lockstep
