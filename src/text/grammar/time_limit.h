#pragma once

#include <ctime>

namespace lockstep::grammar {

// Counts this thread's processor time, which stands still while a job is suspended.
class TimeLimit {
 public:
  explicit TimeLimit(double seconds) : seconds_(seconds), end_(now() + seconds) {}

  double seconds() const { return seconds_; }
  bool passed() const { return now() > end_; }

 private:
  static double now() {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  }

  double seconds_;
  double end_;
};

}  // namespace lockstep::grammar
