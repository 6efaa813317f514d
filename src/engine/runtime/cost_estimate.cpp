#include "engine/runtime/cost_estimate.h"

namespace lockstep {

StepCosts estimate_step_costs(const MemoryPlan& plan, const ModelInfo& model, const Backend& backend) {
  const ModelNeeds& needs = plan.needs;
  const Capabilities& device = backend.info().capabilities;
  const auto bytes_of = [&](const MatrixShape& shape) {
    return static_cast<double>(backend.memory().packed_bytes(shape));
  };
  const auto arithmetic_of = [&](const MatrixShape& shape) {
    return 2 * static_cast<double>(shape.rows * shape.cols) / device.flops_per_byte;
  };

  StepCosts costs;
  std::vector<MatrixShape> dense = needs.layer_gemms;
  if (plan.layout.stages == 1) dense.push_back(needs.head_gemm);
  for (const MatrixShape& shape : dense) {
    costs.dense_weights += bytes_of(shape);
    costs.row += arithmetic_of(shape);
  }
  for (const MixtureShape& mixture : needs.layer_mixtures) {
    const auto experts = static_cast<double>(mixture.experts);
    const auto chosen = static_cast<double>(mixture.chosen);
    costs.expert_weights += experts * (bytes_of(mixture.up) + bytes_of(mixture.down));
    costs.chosen_share = chosen / experts;
    costs.row += chosen * (arithmetic_of(mixture.up) + arithmetic_of(mixture.down));
  }
  costs.cached_token = static_cast<double>(needs.block_bytes[CacheKind::Pages]) / kPageTokens;
  costs.state = static_cast<double>(needs.block_bytes[CacheKind::Slots]);

  // A replayed step still waits for its launches, about half as long.
  const double launches =
      device.bytes_per_launched_layer * static_cast<double>(model.layers) / plan.layout.stages;
  costs.dense_weights += launches / 2;
  costs.interruption = launches;
  return costs;
}

}  // namespace lockstep
