#pragma once

#include "checkpoint/checkpoint.h"

namespace lockstep {

// GPT-J as mesh-transformer-jax saved it: shard_<s>/<piece>.npz. The arrays give every size but the number of
// heads and of rotary dimensions. Those come from a config.json in the folder, or `fallback`, or are
// GPT-J-6B's.
Checkpoint open_mesh_jax(const std::filesystem::path& folder, const std::optional<JsonObject>& fallback);

}  // namespace lockstep
