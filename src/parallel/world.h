#pragma once

#include <functional>
#include <memory>
#include <string>

#include "parallel/communicator.h"
#include "parallel/watchdog.h"

namespace lockstep {

// Thrown on the ranks that did nothing wrong. It is no std::exception, so that only run_program() stops it.
struct PeerFailure {};

// Such as "Open MPI v4.1.4".
std::string mpi_version();

// This process as one of the job's ranks: under mpirun, or alone.
class World {
 public:
  World();
  ~World();

  int rank() const { return all_->rank(); }
  int size() const { return all_->size(); }
  int local_rank() const;  // Among the ranks on this host.
  bool under_launcher() const;
  Communicator& all() { return *all_; }
  Watchdog& watchdog();
  // Whether no other rank needs this one's cores, so that it may keep them while it waits. At first false.
  void set_has_own_cores(bool has_own_cores);

  // Collective. Runs `work` on rank 0 for as long as it takes, without the others' wait counting as a stall.
  void on_first_rank(const std::function<void()>& work);
  // For loops that poll: throws PeerFailure if another rank has failed.
  void check_peers();
  // Ends every rank with `status`, whatever each is doing. However many ranks call it, one message is
  // printed.
  [[noreturn]] void fail(int status, const std::string& message);
  [[noreturn]] void fail_with_peer();

 private:
  std::unique_ptr<Messenger> messenger_;
  std::unique_ptr<Communicator> all_;
};

}  // namespace lockstep
