#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/runtime/runner.h"

namespace lockstep {

struct OpCost {
  std::string name;
  int64_t calls = 0;
  double seconds = 0;
  double bytes = 0;  // Of weights, KV cache and state. Activations are assumed to stay in on-chip caches.
  double flops = 0;  // Of matrix products.
  double integer_flops = 0;  // Those of `flops` that have integer weights.

  double matmul_seconds(const Ceilings& ceilings) const;
  // The roofline time: the longer of reading `bytes` and computing `flops` at the device's peak rates.
  double floor_seconds(const Ceilings& ceilings) const;
};

// Times each op by waiting for the device before and after it, and counts the bytes and flops that it cannot
// avoid. A fused op is run and timed as its separate parts.
class OpProfiler final : public StepProfiler, private Ops {
 public:
  explicit OpProfiler(Backend& backend) : backend_(backend) {}

  Ops& begin_step(const Batch& batch) override;
  void sample(const Matrix& logits, const SampleBatch& batch) override;

  int64_t tokens() const { return tokens_; }
  const std::vector<OpCost>& costs() const { return costs_; }

 private:
  void embed(const Step& step, const EmbedArgs& args) override;
  void linear(const LinearArgs& args) override;
  void add_norm(const Step& step, const AddNormArgs& args) override;
  void attention(const Step& step, const AttentionArgs& args) override;
  void causal_conv(const Step& step, const ConvArgs& args) override;
  void selective_scan(const Step& step, const SelectiveScanArgs& args) override;
  void ssd_scan(const Step& step, const SsdScanArgs& args) override;
  void delta_scan(const Step& step, const DeltaScanArgs& args) override;
  void group_norm(const GroupNormArgs& args) override;
  void gate(const GateArgs& args) override;
  void route(const RouteArgs& args) override;
  void mix_experts(const MixExpertsArgs& args) override;
  void gather_rows(const Step& step, const GatherArgs& args) override;

  OpCost& measure(const std::string& name, double bytes, double flops, const std::function<void()>& op);
  double weight_bytes(const MatrixShape& shape) const;

  Backend& backend_;
  const Batch* batch_ = nullptr;
  int64_t tokens_ = 0;
  std::vector<OpCost> costs_;  // In order of first use.
};

}  // namespace lockstep
