#pragma once

#include <fmt/core.h>

#include "models/families/families.h"

// Readers for the config keys that several families share.

namespace lockstep {

inline constexpr int64_t kMaxHeads = 4096;
inline constexpr int64_t kMaxHeadDim = 4096;

Activation read_activation(const JsonObject& config, const std::string& key, const std::string& fallback);

// Attention whose heads, counted by `key`, divide the model's width among them.
AttentionSpec read_heads(const JsonObject& config, const std::string& key, int64_t fallback, int64_t width);

// max_position_embeddings, lengthened by the rotary scaling.
int64_t read_context(const JsonObject& config, const Rotary& rotary);

// GPT-2's keys, which GPT-J and CodeGen took over.
struct Gpt2Keys {
  struct Defaults {
    int64_t width;
    int64_t layers;
    int64_t heads;
    int64_t vocab;
    int64_t positions;
    bool tied_head;
  };
  Gpt2Keys(const JsonObject& config, const Defaults& defaults, bool head_has_bias);

  ModelSpec model;  // Its layers are empty.
  // These two lack their tensors' names.
  AttentionSpec attention;
  MlpSpec mlp;
};

}  // namespace lockstep
