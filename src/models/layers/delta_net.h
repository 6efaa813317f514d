#pragma once

#include "models/layers/block.h"

namespace lockstep {

// A gated delta net (Yang, Kautz and Hatamizadeh, 2024). Each rank holds an equal share of the key heads,
// with the value heads that read them.
struct DeltaNetSpec {
  std::string prefix;  // What the names of its tensors follow, such as "model.layers.0.linear_attn.".
  int64_t width = 0;   // The model's.
  int64_t key_heads = 0;
  int64_t heads = 0;  // Of values. A multiple of key_heads.
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t taps = 0;

  BlockFacts facts() const;
  std::unique_ptr<LayerBlock> build(Builder& builder) const;
};

}  // namespace lockstep
