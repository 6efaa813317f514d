#pragma once

#include "engine/gpu_check/operands.h"
#include "engine/gpu_check/trial_steps.h"

// For the trials of products, whose inputs and weights repeat after so many rows. Defined in
// weight_trials.cpp.
namespace lockstep {

inline constexpr int64_t kWeightPeriod = RepeatingWeights::kPeriod;
inline constexpr int64_t kInputPeriod = 13;

// Steps for an op that looks only at the number of rows.
TrialStep prompt_step(int64_t rows);
TrialStep replayable_step(int64_t rows);

// A PackedMatrix::input_order that spreads `inputs` over `cols`.
std::vector<int32_t> random_order(int64_t inputs, int64_t cols, RandomValues& random);
// One period of rows as the weights' columns meet them. `order` and `scales` are as in PackedMatrix, or
// empty.
Floats in_order(const Floats& inputs, const std::vector<int32_t>& order, const Floats& scales);

// One period of rows by one period of columns, with the activation and the sum over ranks that `options` ask
// for. `bias` is one period, or empty. It prepares `cpu` anew.
Floats multiply_period(Backend& cpu, const Floats& inputs, const RepeatingWeights& weights,
                       const Floats& bias, LinearArgs options);

}  // namespace lockstep
