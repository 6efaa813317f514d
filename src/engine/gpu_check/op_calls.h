#pragma once

#include <variant>

#include "models/loading/model_source.h"

namespace lockstep {

// The arguments with which a model calls an op in its largest step. The memory behind them may be gone: of a
// pointer, only its alignment and whether it is null still mean anything.
using SequenceOpCall = std::variant<AddNormArgs, AttentionArgs, ConvArgs, SelectiveScanArgs, SsdScanArgs,
                                    DeltaScanArgs, GroupNormArgs, GateArgs, GatherArgs>;
using OpCall = std::variant<EmbedArgs, LinearArgs, RouteArgs, MixExpertsArgs, SequenceOpCall>;

// The calls of one forward pass, in order. A fused op counts as its parts. Nothing runs.
std::vector<OpCall> record_op_calls(Model& model, const StepLimits& limits, const Caches& caches);

// For people: "attention", "linear 4096 to 28672".
std::string name_of(const OpCall& call);

}  // namespace lockstep
