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
    int64_t parts = std::min(count, std::clamp<int64_t>(cycles / kCyclesWorthSharing, 1, 4 * size()));
    if (parts > size()) parts -= parts % size();  // Or one thread would end a whole part after the others.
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

  // A cache line takes up to 200 ns to reach a core on another chiplet, and a decode step has hundreds of
  // rounds. So a round is announced in one line, and each thread claims tasks in a line that the caller need
  // not reset.
  struct alignas(8) Announcement {
    uint32_t round = 0;
    uint32_t tasks = 0;
  };
  // How many of a share's tasks were taken in `round`: by its owner from the front, and by others from the
  // back, where the owner has fetched nothing yet.
  struct alignas(8) Claims {
    uint32_t round = 0;
    uint16_t front = 0;
    uint16_t back = 0;
  };
  struct alignas(128) Share {
    std::atomic<Claims> claims;
    // Touched only by the share's own thread.
    alignas(64) intptr_t fetching = 0;
    Range unfetched;  // Addresses.
  };

  void share_out(int64_t tasks, const void* context, Call call);
  // Runs what tasks of `owner`'s share it can claim, and returns their number.
  uint32_t work_on(int owner, Announcement announced, int thread);
  void fetch_ahead(int thread, int lines);
  uint32_t await_change(const std::atomic<uint32_t>& value, uint32_t old, int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::atomic<bool> stopping_ = false;

  // The line that workers watch. Only a thread that has claimed a task may read call_, context_ and
  // first_task_: they cannot change until that task is counted as finished.
  alignas(128) std::atomic<Announcement> announced_;
  std::atomic<uint32_t> round_ = 0;  // As in announced_, in a size that the kernel can wait on.
  Call call_ = nullptr;
  const void* context_ = nullptr;
  int64_t first_task_ = 0;
  std::atomic<intptr_t> prefetch_from_ = 0;
  std::atomic<int64_t> prefetch_tasks_ = 0;
  std::atomic<int64_t> prefetch_task_bytes_ = 0;

  alignas(128) std::atomic<uint32_t> finished_by_workers_ = 0;  // In all rounds.

  // Touched only by the caller.
  alignas(128) uint32_t expected_of_workers_ = 0;
  struct {
    intptr_t from = 0;
    int64_t tasks = 0;
    int64_t task_bytes = 0;
  } next_prefetch_;
  std::vector<std::thread> workers_;
};

}  // namespace lockstep::cpu
