#pragma once

#include "checkpoint/json_object.h"
#include "models/position_tables.h"

// A config's rotary settings, with each kind of scaling.

namespace lockstep {

struct ScaledRotary {
  Rotary rotary;
  int64_t context = 0;  // max_position_embeddings, or more where the scaling lengthens it.
};

// rope_scaling, unless that is absent or empty; then rope_parameters.
JsonObject rotary_parameters(const JsonObject& config);
// The key of those parameters that names the scaling.
const char* rotary_type_key(const JsonObject& parameters);

// `base` applies unless the parameters name one.
ScaledRotary read_rotary(const JsonObject& config, const JsonObject& parameters, int64_t dims, double base);
// For the families in which all of a head rotates, by rope_theta.
ScaledRotary read_whole_rotary(const JsonObject& config, const JsonObject& parameters, int64_t head_dim,
                               double base);
// How many of a head's dimensions rotate, where `fraction` of them do.
int64_t rotated_dims(const JsonObject& config, int64_t head_dim, double fraction);

}  // namespace lockstep
