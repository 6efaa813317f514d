#include "engine/gpu_check/stand_in.h"

#include <algorithm>

#include "backend/lone_group.h"
#include "engine/gpu_check/comparison.h"
#include "engine/gpu_check/trials.h"

namespace lockstep {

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
}

Floats StandIn::run(const TrialStep& step) {
  const int64_t rows = std::ssize(step.batch.tokens);
  if (layout_.stage > 0) {
    const Matrix input = model_->stage_input().first_rows(rows);
    memory_.write(input, random_.between(rows * input.cols, -2, 2));
  }
  Backend& gpu = memory_.backend();
  gpu.executor().run(step.batch, step.replayable,
                     [&](const Step& padded) { model_->forward(gpu.ops(), padded, caches_); });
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
