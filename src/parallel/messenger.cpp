#include "parallel/messenger.h"

#include <unistd.h>

#include <array>
#include <cstdio>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/units.h"
#include "parallel/launcher.h"
#include "parallel/world.h"

namespace lockstep {
namespace {

bool is_complete(MPI_Request& request) {
  int done = 0;
  check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  return done != 0;
}

}  // namespace

void check_mpi(int result, const char* call) {
  if (result == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  if (MPI_Error_string(result, text.data(), &length) != MPI_SUCCESS)
    fail("{} failed with code {}", call, result);
  fail("{} failed: {}", call, text.data());
}

Messenger::Messenger() {
  if (started_by_launcher()) {
    int level = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &level), "MPI_Init_thread");
    if (level < MPI_THREAD_FUNNELED)
      lockstep::fail("this MPI lacks MPI_THREAD_FUNNELED, which Lockstep needs");
    check_mpi(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &rank_), "MPI_Comm_rank");
    check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size_), "MPI_Comm_size");
    check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &notices_), "MPI_Comm_dup");
  }
  if (size_ == 1) refuse_unconnected_copies();
  lowest_failed_ = size_;
  log::set_rank(rank_);
  watchdog_.emplace(rank_);
}

Messenger::~Messenger() {
  if (!active()) return;
  const Watchdog::Wait waiting(*watchdog_, "MPI to shut down");
  if (MPI_Comm_free(&notices_) != MPI_SUCCESS || MPI_Finalize() != MPI_SUCCESS) {
    log::warn("MPI did not shut down cleanly");
  }
}

void Messenger::wait_until(const std::function<bool()>& done, const char* what, int64_t number) {
  // Spin, then yield, and past any plausible op, sleep. Where ranks share cores, the other may need this very
  // one, so the spin is brief. Elsewhere it outlasts the usual gaps between ranks, since a yield hands any
  // other busy program a whole time slice, while all ranks wait. It is still far shorter than such a slice,
  // because two jobs on the same cores each waste it whenever their other rank is not running.
  const double spin_seconds = has_own_cores_ ? 200e-6 : 5e-6;
  constexpr double kYieldSeconds = 20e-3;
  if (done()) return;
  const double start = now_seconds();
  while (now_seconds() - start < kYieldSeconds) {
    if (done()) return;
    if (now_seconds() - start > spin_seconds) std::this_thread::yield();
  }
  const Watchdog::Wait waiting(*watchdog_, what, number);
  while (!done()) {
    check_peers();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void Messenger::wait(MPI_Request& request, const char* what, int64_t number) {
  wait_until([&] { return is_complete(request); }, what, number);
}

void Messenger::check_peers() {
  if (active() && receive_notices()) throw PeerFailure();
}

bool Messenger::receive_notices() {
  for (;;) {
    int arrived = 0;
    MPI_Status from;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, 0, notices_, &arrived, &from), "MPI_Iprobe");
    if (!arrived) return lowest_failed_ < size_;
    check_mpi(MPI_Recv(&peer_status_, 1, MPI_INT, from.MPI_SOURCE, 0, notices_, MPI_STATUS_IGNORE),
              "MPI_Recv");
    lowest_failed_ = std::min(lowest_failed_, from.MPI_SOURCE);
  }
}

bool Messenger::wait_briefly(MPI_Request& request, double seconds) {
  for (const double end = now_seconds() + seconds; now_seconds() < end;) {
    if (is_complete(request)) return true;
    receive_notices();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

// The lowest rank that failed prints. A rank that is busy, or stuck in a device call, never joins in, so
// both rounds have deadlines; mpirun ends that rank once the others exit. MPI_Finalize is skipped because it
// would wait for it.
void Messenger::fail(int status, const std::optional<std::string>& message) {
  bool printed = false;
  const auto print = [&] {
    if (!message || std::exchange(printed, true)) return;
    log::write(log::Level::Error, rank_ == 0 ? *message : fmt::format("rank {}: {}", rank_, *message));
  };
  const int mine = message ? rank_ : size_;
  int lowest = size_;
  try {
    if (size_ > 1) {
      MPI_Request request = MPI_REQUEST_NULL;
      for (int peer = 0; message && peer < size_; ++peer) {
        if (peer == rank_) continue;
        check_mpi(MPI_Isend(&status, 1, MPI_INT, peer, 0, notices_, &request), "MPI_Isend");
        check_mpi(MPI_Request_free(&request), "MPI_Request_free");
      }
      check_mpi(MPI_Iallreduce(&mine, &lowest, 1, MPI_INT, MPI_MIN, notices_, &request), "MPI_Iallreduce");
      const bool everyone_joined = wait_briefly(request, 2);
      if (everyone_joined ? lowest == rank_ : lowest_failed_ > rank_) print();
      check_mpi(MPI_Ibarrier(notices_, &request), "MPI_Ibarrier");
      wait_briefly(request, 2.5);
    } else {
      print();
    }
  } catch (const Error&) {
    print();  // MPI itself is broken, and the first cause is still the one to tell.
  }
  std::fflush(stdout);
  _exit(message ? status : peer_status_);
}

}  // namespace lockstep
