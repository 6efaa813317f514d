#pragma once

#include <limits>

#include "models/layers/block.h"

namespace lockstep {

// What the two generations have in common.
struct MambaSizes {
  // What transformers' names for its tensors follow, such as "backbone.layers.0.mixer.". Every family has the
  // same names after that.
  std::string prefix;
  int64_t width = 0;  // The model's.
  int64_t channels = 0;
  int64_t state_size = 0;
  int64_t taps = 0;
  bool projection_bias = false;
  bool conv_bias = false;
};

// Mamba (Gu and Dao, 2023). Each rank holds an equal share of the channels.
struct MambaSpec : MambaSizes {
  int64_t dt_rank = 0;
  std::optional<float> selection_epsilon;  // If set, dt, B and C get an RMS norm.
  bool weights_selection = false;          // Those norms have weights.

  BlockFacts facts() const;
  std::unique_ptr<LayerBlock> build(Builder& builder) const;
};

// Mamba-2 (Dao and Gu, 2024). Each rank holds an equal share of the heads, and computes B and C for every
// group that those heads use.
struct Mamba2Spec : MambaSizes {
  int64_t heads = 0;   // Divides `channels`.
  int64_t groups = 0;  // Divides `heads`.
  float dt_min = 0;
  float dt_max = std::numeric_limits<float>::infinity();

  BlockFacts facts() const;
  std::unique_ptr<LayerBlock> build(Builder& builder) const;
};

// A layer's causal convolution over one rank's channels.
struct Convolution {
  const float* weight = nullptr;
  const float* bias = nullptr;
  int64_t taps = 0;
  CacheShare window;

  static Convolution of(Builder& builder, const Fused& channels);
  void apply(const Pass& pass, const Matrix& in, const Matrix& out) const;
};

// For A_log and for the bias of dt. The random values are within the range that training starts from.
inline constexpr FloatForm kDecayForm{
    .transposed = true, .negative_exp = true, .random_center = 1.4F, .random_spread = 1.4F};
inline constexpr FloatForm kStepBiasForm{.random_center = -4.6F, .random_spread = 2.3F};

}  // namespace lockstep
