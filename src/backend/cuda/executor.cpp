#include "backend/cuda/executor.h"

#include <nvtx3/nvToolsExt.h>

namespace lockstep::cuda {
namespace {

// Beyond this a step is long enough to hide its launches.
constexpr int64_t kMostGraphRows = 1024;

}  // namespace

ProfilerRange::ProfilerRange(const char* name) { nvtxRangePushA(name); }

ProfilerRange::~ProfilerRange() { nvtxRangePop(); }

void CudaExecutor::prepare(const StepLimits& limits) {
  limits_ = limits;
  feed_.emplace(context_, limits);
}

void CudaExecutor::begin_layer(int layer) {
  layer_ = layer;
  layer_range_.emplace(fmt::format("layer {}", layer).c_str());
}

bool CudaExecutor::can_record(const Batch& batch) const {
  const int64_t rows = std::ssize(batch.tokens);
  return std::ssize(batch.runs) == rows && std::ssize(batch.output_rows) == rows && rows <= kMostGraphRows &&
         !context_.debugging() && (context_.ranks() == 1 || context_.collectives()->uses_nccl());
}

void CudaExecutor::run(const Batch& batch, bool replayable, const std::function<void(const Step&)>& forward) {
  const int64_t rows = std::ssize(batch.tokens);
  if (rows == 0) return;
  const bool recorded = replayable && can_record(batch) && context_.variants().use(kGraphReplay);
  const ProfilerRange range(std::ssize(batch.runs) == rows ? "decode step" : "prefill step");
  current_ = feed_.value().send(batch, recorded ? graph_rows(rows, limits_) - rows : 0);
  const auto run_plainly = [&] {
    forward(current_.step);
    layer_ = -1;
    layer_range_.reset();
  };
  if (!recorded) return run_plainly();

  // A size runs plainly once, so that the libraries load and connect what it needs outside a recording.
  const auto [entry, is_new] = context_.graphs().try_emplace(current_.step.rows);
  if (is_new) return run_plainly();
  if (!entry->second) entry->second = capture(context_.stream(), std::cref(run_plainly));
  check(cudaGraphLaunch(entry->second.get(), context_.stream()), "replay a decode step");
}

}  // namespace lockstep::cuda
