#pragma once

#include "checkpoint/checkpoint.h"

// A checkpoint has a module for each expert, or one tensor that stacks a matrix of them all. Lockstep
// presents both as the first, under the names that the family's publisher uses.

namespace lockstep {

// For a tensor that transformers names otherwise once it is loaded.
std::string publishers_name_of(const std::string& name, std::string_view model_type);

// Before quantized modules are translated, since their scales are stacked too.
void unstack_experts(Checkpoint& checkpoint);
// After that. It parts each gate from its `up`.
void part_expert_matrices(Checkpoint& checkpoint);

}  // namespace lockstep
