#pragma once

#include "checkpoint/tensor.h"

namespace lockstep {

// A matrix whose values follow from its levels. Each way of storing those overrides fill_levels().
class QuantizedTensor : public Tensor {
 public:
  using Tensor::Tensor;

  void read(const Block& block, const Matrix& out) const final;

 protected:
  // For fill_levels(): throws if what it has just read makes a weight that is not finite.
  void require_finite_levels(const Block& block, const Levels& levels, int64_t first_row) const;
};

}  // namespace lockstep
