#pragma once

#include "models/layers/block.h"

namespace lockstep {

struct MlpSpec {
  int64_t width = 0;  // Between `up` and `down`.
  Activation activation = Activation::GeluTanh;
  Affine
      gate;  // Only if the activation is a gate. If it is absent even so, `up` has the rows of both in turn.
  Affine up;
  Affine down;

  BlockFacts facts() const;
  std::unique_ptr<LayerBlock> build(Builder& builder) const;

  // Names all three, by their modules. `inputs` is also the number of outputs.
  void name(const std::string& gate_module, const std::string& up_module, const std::string& down_module,
            int64_t inputs, bool has_bias = false);

  Range own_columns(const Builder& builder) const;  // This rank's share of `width`.
  // What gives those columns, with the gate if there is one, and how that is joined.
  Fused up_rows(Range columns) const;
  Join up_join() const { return gate.weight.absent() ? Join::Stack : Join::Interleave; }
  Linear declare_up(Builder& builder) const;
};

}  // namespace lockstep
