#pragma once

#include <memory>

#include "models/builder.h"

// What each kind of block offers the layer loop. A kind has a spec with facts() and build(), in a file of its
// own.

namespace lockstep {

struct Norm {
  const float* weight = nullptr;
  const float* bias = nullptr;

  static Norm of(Builder& builder, const Affine& source);  // With a null weight if the source is absent.
};

// A column-parallel product: each rank computes some of the outputs.
struct Linear {
  PackedMatrix weight;
  const float* bias = nullptr;

  static Linear of(Builder& builder, const Fused& rows, Join join = Join::Stack);
  LinearArgs args(const Matrix& in, const Matrix& out, Activation activation = Activation::None) const {
    return {.in = in, .weight = weight, .bias = bias, .activation = activation, .out = out};
  }
};

// Products of one input, whose outputs lie side by side. There are several only where the rows of one weight
// would be quantized in different ways.
struct StackedLinears {
  std::vector<Linear> parts;

  void run_after_norm(Ops& ops, const Step& step, const AddNormArgs& norm, const Matrix& out) const;
};

// What is known of a block before it is built for a rank.
struct BlockFacts {
  std::string kind;  // Its sizes, and the options that decide which kernels it calls.
  std::optional<CacheKind> cache;
  // What ranks share out, such as 12 "attention heads". Each needs at least one.
  int64_t split_count = 0;
  const char* split_unit = "";
  // A rank count that does not divide them works too, if it is at most this.
  int64_t most_unequal_shares = 0;
};

// The row-parallel product that takes a block back to the model's width. Each rank holds some of its inputs,
// so the outputs are summed over ranks.
struct OutputProjection {
  Segments weights;  // Side by side. Experts may have none, since they sum over ranks themselves.
  Segments biases;   // Added together, after the sum over ranks.
  // Above 0 if the block leaves a norm over this many inputs to be finished after that sum, which saves ranks
  // an exchange. See GroupNormScope::Deferred.
  int64_t deferred_width = 0;

  void add(const Affine& source, Range inputs);
};

// One forward pass.
struct Pass {
  Ops& ops;
  const Step& step;
  const Caches& caches;

  Matrix rows_of(const Matrix& scratch) const { return scratch.first_rows(step.rows); }
};

// One rank's part of a mixer or a feed-forward. Building it declares its weights, scratch memory and cache.
class LayerBlock {
 public:
  virtual ~LayerBlock() = default;

  const OutputProjection& output_projection() const { return output_; }
  // Runs `norm`, the block's own ops on norm.out, and `output` with its `in` filled in. The block calls the
  // first and the last itself, so that it can fuse them with their neighbours.
  virtual void forward(const Pass& pass, const AddNormArgs& norm, LinearArgs output) const = 0;

 protected:
  OutputProjection output_;
};

}  // namespace lockstep
