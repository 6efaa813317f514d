#include "backend/cpu/thread_pool.h"

#include <system_error>
#include <utility>

#include "core/error.h"

namespace lockstep::cpu {
namespace {

// Longer than the gaps between a step's ops, and far shorter than a time slice of the kernel's scheduler.
constexpr double kSpinSeconds = 100e-6;

constexpr int64_t kMaxPrefetchBytes = 256 << 10;  // Well within a second-level cache.

constexpr int64_t kMaxRoundTasks = UINT16_MAX;  // What Claims can count.

constexpr auto kRelaxed = std::memory_order_relaxed;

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

// The workers hear of it with the next round, so that the line which they watch is written once.
void ThreadPool::prefetch_when_idle(const void* data, int64_t tasks, int64_t task_bytes) {
  next_prefetch_ = {reinterpret_cast<intptr_t>(data), tasks, task_bytes};
}

// Goes on from where the thread's last call left off.
void ThreadPool::fetch_ahead(int thread, int lines) {
  Share& share = shares_[thread];
  const intptr_t data = prefetch_from_.load(kRelaxed);
  if (std::exchange(share.fetching, data) != data) {
    const Range tasks = split_evenly(prefetch_tasks_.load(kRelaxed), size(), thread);
    const int64_t task_bytes = prefetch_task_bytes_.load(kRelaxed);
    const intptr_t begin = data + tasks.begin * task_bytes;
    share.unfetched = {begin, begin + std::min(tasks.size() * task_bytes, kMaxPrefetchBytes)};
  }
  for (; lines > 0 && share.unfetched.size() > 0; --lines, share.unfetched.begin += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(share.unfetched.begin), 0, 2);
}

// Returns the new value.
uint32_t ThreadPool::await_change(const std::atomic<uint32_t>& value, uint32_t old, int thread) {
  double deadline = 0;
  for (int64_t spin = 1; value.load(std::memory_order_acquire) == old; ++spin) {
    // The pause holds this to about a core's bandwidth. Much of a faster burst would never arrive.
    fetch_ahead(thread, 8);
    relax();
    if (spin % 128 != 0) continue;
    const double now = now_seconds();
    if (deadline == 0) deadline = now + kSpinSeconds;
    if (now > deadline) value.wait(old);
  }
  return value.load(std::memory_order_acquire);
}

void ThreadPool::share_out(int64_t tasks, const void* context, Call call) {
  for (int64_t first = 0; first < tasks; first += kMaxRoundTasks) {
    const Announcement announced = {round_.load(kRelaxed) + 1,
                                    static_cast<uint32_t>(std::min(kMaxRoundTasks, tasks - first))};
    call_ = call;
    context_ = context;
    first_task_ = first;
    prefetch_from_.store(next_prefetch_.from, kRelaxed);
    prefetch_tasks_.store(next_prefetch_.tasks, kRelaxed);
    prefetch_task_bytes_.store(next_prefetch_.task_bytes, kRelaxed);
    announced_.store(announced, std::memory_order_release);
    round_ = announced.round;
    round_.notify_all();

    expected_of_workers_ += announced.tasks - work_on(0, announced, 0);
    fetch_ahead(0, 64);  // The caller may never be idle.
    for (int owner = 1; owner < size(); ++owner) {
      __builtin_prefetch(&shares_[owner].claims);
      if (finished_by_workers_.load(kRelaxed) == expected_of_workers_) break;
      expected_of_workers_ -= work_on(owner, announced, 0);
    }
    for (uint32_t finished = finished_by_workers_.load(); finished != expected_of_workers_;)
      finished = await_change(finished_by_workers_, finished, 0);
  }
}

uint32_t ThreadPool::work_on(int owner, Announcement announced, int thread) {
  const Range range = split_evenly(announced.tasks, size(), owner);
  std::atomic<Claims>& claims = shares_[owner].claims;
  uint32_t finished = 0;
  for (Claims seen = claims.load(std::memory_order_acquire);;) {
    Claims wanted = seen;
    if (seen.round != announced.round) {
      // The share is untouched, unless this thread has slept through the round and the claims are a later
      // one's.
      if (announced_.load(kRelaxed).round != announced.round) break;
      wanted = {announced.round};
    }
    if (wanted.front + wanted.back >= range.size()) break;
    const int64_t task = owner == thread ? range.begin + wanted.front++ : range.end - ++wanted.back;
    if (!claims.compare_exchange_weak(seen, wanted, std::memory_order_acq_rel)) continue;
    call_(context_, first_task_ + task, thread);
    ++finished;
    seen = wanted;
  }
  return finished;
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = 0;;) {
    seen = await_change(round_, seen, thread);
    if (stopping_) return;
    const Announcement announced = announced_.load(std::memory_order_acquire);
    for (int offset = 0; offset < size(); ++offset) {
      const uint32_t finished = work_on((thread + offset) % size(), announced, thread);
      if (finished == 0) continue;
      finished_by_workers_ += finished;
      finished_by_workers_.notify_one();
    }
  }
}

}  // namespace lockstep::cpu
