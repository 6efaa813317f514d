#pragma once

#include "ops/references.h"

namespace lockstep::test {

// Attention with a sink for each head.
Problem attention_problem(const Target& target, const Lengths& lengths, const AttentionSpec& spec,
                          const std::vector<float>& sinks);

}  // namespace lockstep::test
