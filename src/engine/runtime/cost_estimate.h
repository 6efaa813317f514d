#pragma once

#include "engine/runtime/memory_plan.h"
#include "engine/speculation/step_costs.h"

namespace lockstep {

// For the part of the model that this plan's rank holds, which is taken to stand for the other ranks' too.
StepCosts estimate_step_costs(const MemoryPlan& plan, const ModelInfo& model, const Backend& backend);

}  // namespace lockstep
