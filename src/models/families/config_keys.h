#pragma once

#include <fmt/core.h>

#include <functional>

#include "models/families/families.h"
#include "models/families/rotary_keys.h"

// Readers for the config keys that several families share.

namespace lockstep {

inline constexpr int64_t kMaxHeads = 4096;
inline constexpr int64_t kMaxHeadDim = 4096;

Activation read_activation(const JsonObject& config, const std::string& key, const std::string& fallback);

// Attention whose heads, counted by `key`, divide the model's width among them.
AttentionSpec read_heads(const JsonObject& config, const std::string& key, int64_t fallback, int64_t width);

// `alias` if the config has it, and otherwise `own`.
inline const char* key_or_alias(const JsonObject& config, const char* own, const char* alias) {
  return config.has(alias) ? alias : own;
}

// Gives every layer's attention this rotary, and the model its context.
void set_rotary(ModelSpec& model, const ScaledRotary& scaled);

// Which layers have a sliding window: those that layer_types names, or without that key, those that
// `by_default` picks. `window` is 0 if the config has none.
std::vector<bool> read_sliding_layers(const JsonObject& config, size_t layers, int64_t window,
                                      const std::function<bool(int64_t layer)>& by_default);
int64_t read_window(const JsonObject& config);  // sliding_window, or 0.
// Gives those layers the window. Call it once the model has its context.
void set_windows(ModelSpec& model, const std::vector<bool>& sliding, int64_t window);

// Which layers of a hybrid are not attention: those that `key` lists so, or else those that `by_default`
// picks.
std::vector<bool> read_recurrent_layers(const JsonObject& config, const std::string& key, size_t layers,
                                        const std::function<bool(int64_t layer)>& by_default);

// How many experts `key` says there are, and how many a token takes. The last two are the defaults.
ExpertsSpec read_expert_counts(const JsonObject& config, const std::string& key, int64_t count,
                               int64_t chosen);
// The usual names, after `block`, such as "model.layers.0.mlp.". Call it once experts.each has its size.
void name_experts(ExpertsSpec& experts, const std::string& router_module, const std::string& block,
                  int64_t width);

// GPT-2's keys, which GPT-J, CodeGen and GPTBigCode took over.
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
