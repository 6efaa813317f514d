#pragma once

#include <deque>

#include "engine/runtime/memory_plan.h"
#include "engine/step_runner.h"
#include "parallel/layout.h"

namespace lockstep {

// Stands between a runner and its back end, to time each op.
class StepProfiler {
 public:
  virtual ~StepProfiler() = default;

  virtual Ops& begin_step(const Batch& batch) = 0;  // Gives the ops for that batch's forward pass.
  virtual void sample(const Matrix& logits, const SampleBatch& batch) = 0;
};

// What the first rank of a replica tells the others to do.
struct Order {
  enum class Kind { Forward, Sample, ForwardAndSample, Collect, KeepAlive, Stop };
  Kind kind = Kind::KeepAlive;
  // Whether the first rank is timing each op, and so replays no recorded step. Then no rank may replay, since
  // a recorded step is padded, and its sums over ranks would not match the first rank's in size.
  bool profiled = false;
  ForwardOrder forward;
  SampleBatch samples;
};

// Runs steps on one replica's ranks. Its first rank gives the orders; the others serve() them, and so hold no
// state of any request.
class Runner final : public StepRunner {
 public:
  Runner(Watchdog& watchdog, RankLayout& layout, Backend& backend, std::unique_ptr<Model> model,
         const MemoryPlan& plan);

  // Running ahead needs a token to be sampled on the device that embeds it, which rules out a pipeline.
  bool runs_ahead() const override { return backend_.info().capabilities.runs_ahead && depth() == 1; }
  int depth() const override { return layout_.sizes().stages; }
  void forward(const ForwardOrder& order) override;
  void sample(const SampleBatch& batch) override;
  void collect(SampleResults& results) override;
  void keep_alive() override;
  void stop();

  void serve();  // Until the first rank calls stop().

  void profile_with(StepProfiler* profiler) { profiler_ = profiler; }  // Null undoes it.

 private:
  bool has_followers() const { return layout_.sizes().tensor * layout_.sizes().stages > 1; }
  bool is_last_stage() const { return layout_.pipeline().rank() + 1 == layout_.sizes().stages; }
  void send(Order order);
  std::string relay(std::string message);
  void run_forward(const ForwardOrder& order, bool replayable);
  void run_sampler(const SampleBatch& batch);
  void collect_from_device(SampleResults& results);

  Watchdog& watchdog_;
  RankLayout& layout_;
  Backend& backend_;
  std::unique_ptr<Model> model_;
  PerCache<Buffer> cache_memory_;
  Caches caches_;
  StepProfiler* profiler_ = nullptr;
  ForwardOrder held_;             // With several stages: the forward pass that the next sample() starts.
  int64_t logit_rows_ = 0;        // Of the latest forward pass.
  std::deque<bool> has_samples_;  // For each step that awaits collecting.
  int64_t steps_ = 0;
  int64_t collected_steps_ = 0;
  double last_keep_alive_ = 0;
};

}  // namespace lockstep
