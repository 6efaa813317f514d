#pragma once

#include "models/families/config_keys.h"

// For the families that are Llama with changes. They give it their own defaults, by
// JsonObject::with_defaults().

namespace lockstep {

// Its heads, and their tensors, whose names follow `at`.
AttentionSpec read_attention(const JsonObject& config, int64_t width);
void name_attention(AttentionSpec& attention, const std::string& at, int64_t width, bool has_bias);

// All of read_llama() but the rotary and the context.
ModelSpec read_llama_without_rotary(const JsonObject& config, const std::string& activation_key);

// What the names of a layer's tensors begin with.
inline std::string llama_layer(size_t index) { return fmt::format("model.layers.{}.", index); }

// q_norm and k_norm, with that Source::offset.
void add_head_norms(ModelSpec& model, float offset);

}  // namespace lockstep
