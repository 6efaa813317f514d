#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

namespace lockstep {

// A thread that ends the process, saying why, when the main thread waits too long or a signal asks it to.
// It works even while the main thread is deep inside a step, a driver or MPI.
class Watchdog {
 public:
  static constexpr double kDefaultLimit = 600;

  explicit Watchdog(int rank);
  ~Watchdog();

  // For programs; a library leaves signals to its caller.
  static void take_signals();
  // 0 never times out.
  void set_limit(double seconds);

  // Marks the main thread as waiting for "<what> <number>" (without the number if it is negative). Waits
  // nest, and the innermost is the one timed.
  class Wait {
   public:
    Wait(Watchdog& watchdog, const char* what, int64_t number = -1);
    Wait(const Wait&) = delete;
    ~Wait();

   private:
    friend class Watchdog;
    Watchdog& watchdog_;
    const Wait* outer_;
    const char* what_;
    int64_t number_;
  };

  // While it lives, `rescue` runs on the watchdog's thread before the process ends. It saves what it can,
  // and returns a sentence for the last message, or nothing.
  class Rescue {
   public:
    Rescue(Watchdog& watchdog, std::function<std::string()> rescue);
    Rescue(const Rescue&) = delete;
    ~Rescue();

   private:
    Watchdog& watchdog_;
  };

 private:
  void watch();
  void set_wait(const Wait* wait);
  [[noreturn]] void end_process(int status, std::string reason);

  const int rank_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool closing_ = false;
  double limit_ = kDefaultLimit;
  const Wait* wait_ = nullptr;
  int64_t ticks_waited_ = 0;
  std::function<std::string()> rescue_;
  std::thread thread_;
};

}  // namespace lockstep
