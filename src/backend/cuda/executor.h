#pragma once

#include "backend/cuda/step_feed.h"
#include "core/error.h"

namespace lockstep::cuda {

// Names a stretch of the host's work in Nsight's timeline.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();
};

// Runs steps, plainly or from a recorded graph, and knows which step and layer are being enqueued.
class CudaExecutor final : public Executor {
 public:
  explicit CudaExecutor(Context& context) : context_(context) {}

  void prepare(const StepLimits& limits);
  void run(const Batch& batch, bool replayable, const std::function<void(const Step&)>& forward) override;
  void synchronize() override { context_.synchronize(); }

  const DeviceStep& current_step() const { return current_; }
  void begin_layer(int layer);

  // When debugging, waits for the op, so that an error names the op that faulted on the device.
  template <class Launches>
  void enqueue(const char* op, const Launches& launches) {
    try {
      launches();
      if (context_.debugging()) context_.synchronize();
    } catch (const Error& error) {
      if (!context_.debugging()) throw;  // The fault may be an earlier op's.
      fail("{} failed{}: {}", op, layer_ < 0 ? "" : fmt::format(" in layer {}", layer_), error.what());
    }
  }

 private:
  bool can_record(const Batch& batch) const;

  Context& context_;
  StepLimits limits_;
  std::optional<StepFeed> feed_;
  DeviceStep current_;
  int layer_ = -1;
  std::optional<ProfilerRange> layer_range_;
};

}  // namespace lockstep::cuda
