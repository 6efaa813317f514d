#pragma once

#include "models/families/config_keys.h"

// Readers for the keys of Mamba layers, which each family spells in its own way.

namespace lockstep {

void require_silu(const JsonObject& config, const std::string& key);
int64_t read_dt_rank(const JsonObject& config, const std::string& key, int64_t width);
// Call it once `mamba` has its heads.
void read_groups(const JsonObject& config, const std::string& key, int64_t fallback, Mamba2Spec& mamba);
void read_dt_limits(const JsonObject& config, const std::string& key, Mamba2Spec& mamba);

// The keys that begin with mamba_, as Jamba and Granite have them.
MambaSizes read_hybrid_sizes(const JsonObject& config, int64_t width, int64_t default_state_size);

}  // namespace lockstep
