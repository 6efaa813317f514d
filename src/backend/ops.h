#pragma once

#include <optional>

#include "backend/args/dense.h"
#include "backend/args/experts.h"
#include "backend/args/sequence.h"

// What a model's forward pass is written in. Unless noted, pointers are device memory, matrices have one
// row per token of the step and the back end's activation dtype, and sums are kept in fp32. Matrices may be
// column ranges of wider ones, so only their element's alignment is certain. `const float*` parameters are
// dense, start on a 16-byte boundary, and where marked optional may be null.
namespace lockstep {

// A norm and an MLP: `up` reads norm.out, and `down` reads columns that include all that `up` activates.
struct NormMlpArgs {
  AddNormArgs norm;
  LinearArgs up;
  // For a parallel block with one norm, as in GPT-J. It runs between the two products, on the columns of
  // up.out before up.activation_from.
  std::optional<AttentionArgs> attention;
  LinearArgs down;
};

// Calls may return before the work is done; they take effect in order. A row's result never depends on the
// other rows, or on how its sequence was cut into runs: always on the CPU, and on a GPU if deterministic.
class Ops {
 public:
  virtual ~Ops() = default;

  virtual void embed(const Step& step, const EmbedArgs& args) = 0;
  virtual void linear(const LinearArgs& args) = 0;
  virtual void add_norm(const Step& step, const AddNormArgs& args) = 0;
  virtual void attention(const Step& step, const AttentionArgs& args) = 0;
  virtual void causal_conv(const Step& step, const ConvArgs& args) = 0;
  virtual void selective_scan(const Step& step, const SelectiveScanArgs& args) = 0;
  virtual void ssd_scan(const Step& step, const SsdScanArgs& args) = 0;
  virtual void delta_scan(const Step& step, const DeltaScanArgs& args) = 0;
  virtual void group_norm(const GroupNormArgs& args) = 0;
  virtual void gate(const GateArgs& args) = 0;
  virtual void route(const RouteArgs& args) = 0;
  virtual void mix_experts(const MixExpertsArgs& args) = 0;
  virtual void gather_rows(const Step& step, const GatherArgs& args) = 0;

  // Fused ops give the same bits as these calls in turn. A back end overrides one to save a pass or a launch.
  // `projection` reads norm.out.
  virtual void norm_linear(const Step& step, const AddNormArgs& norm, const LinearArgs& projection) {
    add_norm(step, norm);
    linear(projection);
  }
  virtual void norm_mlp(const Step& step, const NormMlpArgs& args) {
    norm_linear(step, args.norm, args.up);
    if (args.attention) attention(step, *args.attention);
    linear(args.down);
  }

  // For profilers and error messages: the ops that follow belong to this layer.
  virtual void begin_layer(int /*layer*/) {}
};

}  // namespace lockstep
