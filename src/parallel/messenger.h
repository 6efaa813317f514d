#pragma once

#include <mpi.h>

#include <functional>
#include <optional>
#include <string>

#include "parallel/watchdog.h"

// Private to src/parallel.
namespace lockstep {

void check_mpi(int result, const char* call);

// Owns MPI's start and end, all waiting on other ranks, and the notices by which ranks fail together.
class Messenger {
 public:
  Messenger();
  Messenger(const Messenger&) = delete;
  ~Messenger();

  // False when no launcher started this process: MPI is then never started, which saves a third of a second.
  bool active() const { return notices_ != MPI_COMM_NULL; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  Watchdog& watchdog() { return *watchdog_; }

  void set_has_own_cores(bool has_own_cores) { has_own_cores_ = has_own_cores; }

  // These spin briefly, then give the core away. They throw PeerFailure if another rank fails meanwhile.
  void wait_until(const std::function<bool()>& done, const char* what, int64_t number = -1);
  void wait(MPI_Request& request, const char* what, int64_t number = -1);
  void check_peers();

  // See World::fail(). With no message, another rank is the one that failed.
  [[noreturn]] void fail(int status, const std::optional<std::string>& message);

 private:
  bool receive_notices();
  bool wait_briefly(MPI_Request& request, double seconds);

  int rank_ = 0;
  int size_ = 1;
  MPI_Comm notices_ = MPI_COMM_NULL;
  int lowest_failed_ = 0;  // size_ while no rank is known to have failed.
  int peer_status_ = 1;
  bool has_own_cores_ = false;
  std::optional<Watchdog> watchdog_;
};

}  // namespace lockstep
