#pragma once

#include "engine/gpu_check/op_calls.h"
#include "engine/gpu_check/operands.h"
#include "engine/gpu_check/trial_steps.h"

namespace lockstep {

// One layer of each kind that a model has, with random weights, on a GPU that is joined to no other. See
// ModelLayout::stand_in.
class StandIn {
 public:
  StandIn(Backend& gpu, const ModelSource& source, const ModelLayout& layout);

  std::vector<OpCall> op_calls() { return record_op_calls(*model_, layout_.limits, caches_); }

  const std::vector<TrialStep>& steps() const { return steps_.steps; }
  // Takes steps() in order. The result is the logits, or on an earlier pipeline stage what it hands on.
  Floats run(const TrialStep& step);
  int64_t result_width() const { return result().cols; }

 private:
  bool is_last_stage() const { return layout_.stage + 1 == layout_.stages; }
  Matrix result() const { return is_last_stage() ? model_->logits() : model_->stage_output(); }

  ModelLayout layout_;
  TrialMemory memory_;
  RandomValues random_{0};
  TrialSteps steps_;
  std::unique_ptr<Model> model_;
  Caches caches_;
  std::byte* choice_bias_ = nullptr;  // Null without experts. See PinnedRouting.
};

}  // namespace lockstep
