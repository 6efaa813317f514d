#include "engine/gpu_check/op_calls.h"

#include <fmt/core.h>

namespace lockstep {
namespace {

class Recorder final : public Ops {
 public:
  void embed(const Step&, const EmbedArgs& args) override { calls.emplace_back(args); }
  void linear(const LinearArgs& args) override { calls.emplace_back(args); }
  void add_norm(const Step&, const AddNormArgs& args) override { calls.emplace_back(args); }
  void attention(const Step&, const AttentionArgs& args) override { calls.emplace_back(args); }
  void causal_conv(const Step&, const ConvArgs& args) override { calls.emplace_back(args); }
  void selective_scan(const Step&, const SelectiveScanArgs& args) override {
    // The product within it is tuned like any other, and so is tried at every size too.
    linear({.in = args.dt_low, .weight = args.dt_weight, .out = args.out});
    calls.emplace_back(args);
  }
  void ssd_scan(const Step&, const SsdScanArgs& args) override { calls.emplace_back(args); }
  void delta_scan(const Step&, const DeltaScanArgs& args) override { calls.emplace_back(args); }
  void group_norm(const GroupNormArgs& args) override { calls.emplace_back(args); }
  void gate(const GateArgs& args) override { calls.emplace_back(args); }
  void route(const RouteArgs& args) override { calls.emplace_back(args); }
  void mix_experts(const MixExpertsArgs& args) override { calls.emplace_back(args); }
  void gather_rows(const Step&, const GatherArgs& args) override { calls.emplace_back(args); }

  std::vector<OpCall> calls;
};

}  // namespace

std::vector<OpCall> record_op_calls(Model& model, const StepLimits& limits, const Caches& caches) {
  Recorder recorder;
  model.forward(recorder, {.rows = limits.rows, .run_count = limits.runs, .outputs = limits.outputs}, caches);
  return std::move(recorder.calls);
}

std::string name_of(const OpCall& call) {
  if (const auto* linear = std::get_if<LinearArgs>(&call))
    return fmt::format("linear {} to {}", linear->weight.shape.cols, linear->weight.shape.rows);
  if (std::holds_alternative<EmbedArgs>(call)) return "embed";
  if (std::holds_alternative<RouteArgs>(call)) return "route";
  if (std::holds_alternative<MixExpertsArgs>(call)) return "mix_experts";
  constexpr const char* kNames[] = {"add_norm",   "attention",  "causal_conv", "selective_scan", "ssd_scan",
                                    "delta_scan", "group_norm", "gate",        "gather_rows"};
  static_assert(std::size(kNames) == std::variant_size_v<SequenceOpCall>);
  return kNames[std::get<SequenceOpCall>(call).index()];
}

}  // namespace lockstep
