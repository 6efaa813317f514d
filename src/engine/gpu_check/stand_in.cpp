#include "engine/gpu_check/stand_in.h"

#include <algorithm>

#include "backend/lone_group.h"
#include "engine/gpu_check/comparison.h"
#include "engine/gpu_check/periods.h"
#include "engine/gpu_check/trials.h"

namespace lockstep {
namespace {

// Passes every call on, but lets a bias alone choose the experts. Otherwise one rounding could settle a near
// tie the other way, and change a row altogether. The experts' weights still follow the inputs.
class PinnedRouting final : public Ops {
 public:
  PinnedRouting(Ops& ops, const std::byte* bias) : ops_(ops), bias_(reinterpret_cast<const float*>(bias)) {}

  // Its values are further apart than any two scores.
  static Floats draw_bias(RandomValues& random) {
    Floats bias;
    for (const int32_t place : random_order(kMaxExperts, kMaxExperts, random))
      bias.push_back(2 * static_cast<float>(place));
    return bias;
  }

  void route(const RouteArgs& args) override {
    RouteArgs pinned = args;
    pinned.by_sigmoid = pinned.normalizes = true;
    pinned.choice_bias = bias_;
    pinned.groups = pinned.chosen_groups = 1;
    ops_.route(pinned);
  }

  void embed(const Step& step, const EmbedArgs& args) override { ops_.embed(step, args); }
  void linear(const LinearArgs& args) override { ops_.linear(args); }
  void add_norm(const Step& step, const AddNormArgs& args) override { ops_.add_norm(step, args); }
  void attention(const Step& step, const AttentionArgs& args) override { ops_.attention(step, args); }
  void causal_conv(const Step& step, const ConvArgs& args) override { ops_.causal_conv(step, args); }
  void selective_scan(const Step& step, const SelectiveScanArgs& args) override {
    ops_.selective_scan(step, args);
  }
  void ssd_scan(const Step& step, const SsdScanArgs& args) override { ops_.ssd_scan(step, args); }
  void delta_scan(const Step& step, const DeltaScanArgs& args) override { ops_.delta_scan(step, args); }
  void group_norm(const GroupNormArgs& args) override { ops_.group_norm(args); }
  void gate(const GateArgs& args) override { ops_.gate(args); }
  void mix_experts(const MixExpertsArgs& args) override { ops_.mix_experts(args); }
  void gather_rows(const Step& step, const GatherArgs& args) override { ops_.gather_rows(step, args); }
  void norm_linear(const Step& step, const AddNormArgs& norm, const LinearArgs& projection) override {
    ops_.norm_linear(step, norm, projection);
  }
  void norm_mlp(const Step& step, const NormMlpArgs& args) override { ops_.norm_mlp(step, args); }
  void begin_layer(int layer) override { ops_.begin_layer(layer); }

 private:
  Ops& ops_;
  const float* bias_;
};

}  // namespace

StandIn::StandIn(Backend& gpu, const ModelSource& source, const ModelLayout& layout)
    : layout_(layout), memory_(gpu) {
  const ModelNeeds needs = source.needs(gpu, layout);
  gpu.prepare(needs.workload);
  // With no other rank to add its share, any other token would embed as zeros.
  const Range own_tokens = split_evenly(source.info().vocab, layout.ranks, layout.rank);
  // Four sequences are not padded when they are replayed, so the same kernels run either way.
  steps_ =
      make_trial_steps(layout.limits, needs.workload.head_dim > 0, own_tokens, 4, source.info().short_length);
  model_ = source.load(gpu, layout);
  caches_ = memory_.caches(steps_.blocks, needs.block_bytes);
  if (!needs.workload.mixtures.empty()) choice_bias_ = memory_.allocate(kMaxExperts * 4);
}

Floats StandIn::run(const TrialStep& step) {
  const int64_t rows = std::ssize(step.batch.tokens);
  if (layout_.stage > 0) {
    const Matrix input = model_->stage_input().first_rows(rows);
    memory_.write(input, random_.between(rows * input.cols, -2, 2));
  }
  Backend& gpu = memory_.backend();
  // Each step has other experts, so that choices left from the one before would show.
  if (choice_bias_ != nullptr)
    gpu.memory().upload(choice_bias_, PinnedRouting::draw_bias(random_).data(), kMaxExperts * 4);
  PinnedRouting ops(gpu.ops(), choice_bias_);
  gpu.executor().run(step.batch, step.replayable,
                     [&](const Step& padded) { model_->forward(ops, padded, caches_); });
  return memory_.read(result().first_rows(is_last_stage() ? std::ssize(step.batch.output_rows) : rows));
}

double try_whole_steps(Backend& gpu, Backend& plain, const ModelSource& source, const ModelLayout& stand_in) {
  // One at a time, since two stand-ins might take more memory than the model.
  std::vector<Floats> expected;
  {
    StandIn model(plain, source, stand_in);
    for (const TrialStep& step : model.steps()) expected.push_back(model.run(step));
  }
  StandIn model(gpu, source, stand_in);
  // The bits should be equal, but cuBLASLt does not promise that between a graph and a stream. One rounding
  // that went the other way could then move an FP8 value by 2^-4.
  const std::vector<MatrixShape> gemms = source.needs(gpu, stand_in).workload.gemms;
  const bool rounds_to_fp8 =
      std::ranges::count(gemms, kFp8ByRow, &MatrixShape::format) > 0 || gpu.info().kv_type == KvType::Fp8;
  Comparison comparison(rounds_to_fp8 ? 0x1p-4 : tolerance_for(gpu.info().dtype), lone_group());
  for (size_t i = 0; i < expected.size(); ++i) {
    comparison.compare_rows(model.run(model.steps()[i]), expected[i], model.result_width());
    comparison.end_step(model.steps()[i].description());
  }
  return comparison.share_of_tolerance();
}

}  // namespace lockstep
