#include "backend/cpu/thread_pool.h"

#include <system_error>
#include <utility>

#include "core/error.h"

namespace lockstep::cpu {
namespace {

// Longer than the gaps between a step's ops, and far shorter than a time slice of the kernel's scheduler.
constexpr double kSpinSeconds = 100e-6;

constexpr int64_t kMaxPrefetchBytes = 256 << 10;  // Well within a second-level cache.

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++round_;
  round_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::prefetch_when_idle(const void* data, int64_t tasks, int64_t task_bytes) {
  for (int thread = 0; thread < size(); ++thread) {
    const Range range = split_evenly(tasks, size(), thread);
    Share& share = shares_[thread];
    share.prefetch_from.store(reinterpret_cast<intptr_t>(data) + range.begin * task_bytes,
                              std::memory_order_relaxed);
    share.prefetch_bytes.store(std::min(range.size() * task_bytes, kMaxPrefetchBytes),
                               std::memory_order_relaxed);
  }
}

// Returns the new value.
int32_t ThreadPool::await_change(const std::atomic<int32_t>& value, int32_t old, int thread) {
  Share& share = shares_[thread];
  const intptr_t prefetch_from = share.prefetch_from.load(std::memory_order_relaxed);
  const int64_t prefetch_bytes = share.prefetch_bytes.load(std::memory_order_relaxed);
  if (std::exchange(share.fetching, prefetch_from) != prefetch_from) share.fetched_bytes = 0;
  double deadline = 0;
  for (int64_t spin = 1; value.load(std::memory_order_acquire) == old; ++spin) {
    if (share.fetched_bytes < prefetch_bytes) {
      for (int line = 0; line < 8; ++line, share.fetched_bytes += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(prefetch_from + share.fetched_bytes), 0, 2);
      }
    } else {
      relax();
    }
    if (spin % 128 != 0) continue;
    const double now = now_seconds();
    if (deadline == 0) deadline = now + kSpinSeconds;
    if (now > deadline) value.wait(old);
  }
  return value.load(std::memory_order_acquire);
}

void ThreadPool::share_out(int64_t tasks, const void* context, Call call) {
  call_ = call;
  context_ = context;
  unfinished_.store(static_cast<int32_t>(tasks), std::memory_order_relaxed);
  for (int thread = 0; thread < size(); ++thread) {
    const Range range = split_evenly(tasks, size(), thread);
    shares_[thread].end = range.end;
    shares_[thread].unclaimed.store(static_cast<int32_t>(range.size()), std::memory_order_release);
  }
  ++round_;
  round_.notify_all();
  drain(0);
  for (int32_t left = unfinished_.load(); left != 0;) left = await_change(unfinished_, left, 0);
}

void ThreadPool::drain(int thread) {
  int32_t finished = 0;
  for (int offset = 0; offset < size(); ++offset) {
    Share& share = shares_[(thread + offset) % size()];
    for (int32_t left = share.unclaimed.load(std::memory_order_relaxed); left > 0;) {
      if (!share.unclaimed.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) continue;
      call_(context_, share.end - left, thread);
      ++finished;
      --left;
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished && thread != 0) unfinished_.notify_one();
}

void ThreadPool::serve(int thread) {
  for (int32_t seen = 0;;) {
    seen = await_change(round_, seen, thread);
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace lockstep::cpu
