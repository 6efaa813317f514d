#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "core/units.h"

namespace lockstep::cpu {

// Runs numbered tasks on the calling thread and its workers. Each thread starts on a consecutive share of the
// tasks and then takes what is left of the others'. The caller waits for tasks, never for threads, so a
// worker that is asleep or has lost its core holds nobody up. Used from one thread at a time.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for each task. `cycles` is a rough cost of them all. `body` must not throw.
  template <class Body>
  void for_each(int64_t tasks, int64_t cycles, const Body& body) {
    if (tasks <= 1 || size() == 1 || cycles < kCyclesWorthSharing) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    share_out(tasks, &body, [](const void* context, int64_t task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

  // Calls body(range, thread) for a few ranges that together cover [0, count).
  template <class Body>
  void for_ranges(int64_t count, int64_t cycles, const Body& body) {
    const int64_t parts = std::min(count, std::clamp<int64_t>(cycles / kCyclesWorthSharing, 1, 4 * size()));
    for_each(parts, cycles,
             [&](int64_t part, int thread) { body(split_evenly(count, parts, part), thread); });
  }

  // Memory that a coming for_each() will read, `task_bytes` for each task. Threads with nothing to do fetch
  // the start of their shares of it. Only a hint: the addresses need not be valid.
  void prefetch_when_idle(const void* data, int64_t tasks, int64_t task_bytes);

  static constexpr int64_t kCyclesWorthSharing = 6000;
  static constexpr int64_t kAlwaysShare = int64_t{1} << 40;

 private:
  using Call = void (*)(const void* context, int64_t task, int thread);

  // Lowering `unclaimed` claims a task. Only then may `end`, call_ and context_ be read: they cannot change
  // until that task is counted as finished.
  struct alignas(128) Share {
    std::atomic<int32_t> unclaimed = 0;
    int64_t end = 0;
    std::atomic<intptr_t> prefetch_from = 0;
    std::atomic<int64_t> prefetch_bytes = 0;
    // Touched only by the share's own thread.
    alignas(64) intptr_t fetching = 0;
    int64_t fetched_bytes = 0;
  };

  void share_out(int64_t tasks, const void* context, Call call);
  void drain(int thread);
  int32_t await_change(const std::atomic<int32_t>& value, int32_t old, int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  Call call_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<bool> stopping_ = false;
  alignas(128) std::atomic<int32_t> round_ = 0;
  alignas(128) std::atomic<int32_t> unfinished_ = 0;
  std::vector<std::thread> workers_;
};

}  // namespace lockstep::cpu
