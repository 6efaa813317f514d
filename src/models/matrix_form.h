#pragma once

#include <span>

#include "models/weights.h"

// How segments that may each be quantized in their own way become one matrix, with no weight's value changed.
namespace lockstep {

// Sets segment.quantization and segment.is_rounded.
void choose_quantization(Segment& segment, MatrixRole role, Quantization asked,
                         const StoredQuantizations& stored);

// Whether two segments that read the same inputs can be rows of one matrix, and neither take more room.
bool stack_freely(const Segment& a, const Segment& b);

// Sets the weight's shape, input order and input scales from its segments. Where no one format holds them
// all, as when only one of a gated MLP's two first matrices is quantized, the weight is left unquantized.
void choose_form(Weight& weight);

// Gives experts' weights, each of which has its own form, one shape, and input orders for all or for none.
void choose_common_form(std::span<Weight> experts);

}  // namespace lockstep
