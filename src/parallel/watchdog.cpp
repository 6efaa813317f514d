#include "parallel/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>

#include "core/error.h"
#include "core/exit_status.h"
#include "core/log.h"

namespace lockstep {
namespace {

// Time is counted in ticks, not read from a clock, so that a job that was suspended whole can go on.
constexpr double kTickSeconds = 0.05;

std::atomic<int> received_signal = 0;

void note_signal(int number) { received_signal = number; }

void handle(int number, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  if (sigaction(number, &action, nullptr) != 0) fail_errno("handle signal", std::to_string(number));
}

}  // namespace

Watchdog::Watchdog(int rank) : rank_(rank), thread_([this] { watch(); }) {}

void Watchdog::take_signals() {
  handle(SIGINT, note_signal);
  handle(SIGTERM, note_signal);
  // A closed pipe or a file size limit then fails the write, which names the file.
  handle(SIGPIPE, SIG_IGN);
  handle(SIGXFSZ, SIG_IGN);
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Watchdog::set_limit(double seconds) {
  const std::lock_guard lock(mutex_);
  limit_ = seconds;
}

void Watchdog::set_wait(const Wait* wait) {
  const std::lock_guard lock(mutex_);
  wait_ = wait;
  ticks_waited_ = 0;
}

Watchdog::Wait::Wait(Watchdog& watchdog, const char* what, int64_t number)
    : watchdog_(watchdog), outer_(watchdog.wait_), what_(what), number_(number) {
  watchdog_.set_wait(this);
}

Watchdog::Wait::~Wait() { watchdog_.set_wait(outer_); }

Watchdog::Rescue::Rescue(Watchdog& watchdog, std::function<std::string()> rescue) : watchdog_(watchdog) {
  const std::lock_guard lock(watchdog_.mutex_);
  watchdog_.rescue_ = std::move(rescue);
}

Watchdog::Rescue::~Rescue() {
  const std::lock_guard lock(watchdog_.mutex_);
  watchdog_.rescue_ = nullptr;
}

void Watchdog::watch() {
  std::unique_lock lock(mutex_);
  while (!wake_.wait_for(lock, std::chrono::duration<double>(kTickSeconds), [&] { return closing_; })) {
    if (const int number = received_signal; number != 0) {
      if (rank_ == 0) {
        end_process(kExitStopped, number == SIGINT
                                      ? "interrupted by SIGINT"
                                      : "stopped by SIGTERM, which mpirun also sends when another rank ends");
      }
      // mpirun sends SIGKILL to all as soon as one rank ends, so rank 0 gets time to save its results first.
      std::this_thread::sleep_for(std::chrono::milliseconds(600));
      _exit(kExitStopped);
    }
    // Rank 0 times out first, so that one message is printed.
    const double patience = limit_ + (rank_ == 0 ? 0 : 3);
    if (wait_ == nullptr || limit_ == 0 || ++ticks_waited_ * kTickSeconds < patience) continue;
    std::string waits;
    for (const Wait* wait = wait_; wait != nullptr; wait = wait->outer_) {
      waits += fmt::format("{}{}", waits.empty() ? "" : ", during ", wait->what_);
      if (wait->number_ >= 0) waits += fmt::format(" {}", wait->number_);
    }
    end_process(
        kExitFailed,
        fmt::format("the job has stalled: rank {} waited more than {} s for {} (--watchdog sets the limit)",
                    rank_, limit_, waits));
  }
}

void Watchdog::end_process(int status, std::string reason) {
  if (const std::string saved = rescue_ ? rescue_() : ""; !saved.empty()) reason += ". " + saved;
  log::write(log::Level::Error, reason);
  _exit(status);
}

}  // namespace lockstep
