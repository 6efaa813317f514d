#include "parallel/communicator.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <list>
#include <utility>

#include "core/log.h"
#include "parallel/messenger.h"

namespace lockstep {
namespace {

constexpr int64_t kExchangeBytes = 128 << 10;
constexpr int64_t kLargestMessage = 1 << 30;  // MPI counts are ints.

// One rank's part of the memory that ranks on a host share. Rounds alternate between the two buffers: a rank
// can start round n + 2 only after all have started n + 1, and so have finished reading n.
struct Mailbox {
  alignas(64) std::atomic<uint64_t> round = 0;
  alignas(64) std::byte buffers[2][kExchangeBytes];
};

// A message travels as its odd bytes, then as pieces of kLargestMessage. Each piece's tag is the number that
// follow it, so the first tells the receiver the whole size.
struct Outgoing {
  std::string message;
  std::vector<MPI_Request> pieces;
};

}  // namespace

struct Communicator::Mpi {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Win window = MPI_WIN_NULL;
  std::vector<Mailbox*> mailboxes;  // Empty if the ranks are on several hosts.
  uint64_t round = 0;
  // What MPI reads and writes for a pending call. A PeerFailure unwinds past the caller's buffer while MPI
  // still makes progress, so that is never handed over.
  std::vector<std::byte> gathered;
  std::string transit;
  std::list<Outgoing> outgoing;

  void forget_sent() {
    while (!outgoing.empty()) {
      int done = 0;
      std::vector<MPI_Request>& pieces = outgoing.front().pieces;
      check_mpi(MPI_Testall(pieces.size(), pieces.data(), &done, MPI_STATUSES_IGNORE), "MPI_Testall");
      if (!done) return;
      outgoing.pop_front();
    }
  }

  void share_memory(int rank, int size) {
    // Each rank maps the window at a page boundary, so aligning an address gives the same place in all.
    const auto aligned = [](void* start) {
      size_t room = sizeof(Mailbox) + alignof(Mailbox);
      return static_cast<Mailbox*>(std::align(alignof(Mailbox), sizeof(Mailbox), start, room));
    };
    void* start = nullptr;
    check_mpi(
        MPI_Win_allocate_shared(sizeof(Mailbox) + alignof(Mailbox), 1, MPI_INFO_NULL, comm, &start, &window),
        "MPI_Win_allocate_shared");
    check_mpi(MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN), "MPI_Win_set_errhandler");
    for (int peer = 0; peer < size; ++peer) {
      MPI_Aint bytes = 0;
      int unit = 0;
      check_mpi(MPI_Win_shared_query(window, peer, &bytes, &unit, &start), "MPI_Win_shared_query");
      mailboxes.push_back(aligned(start));
    }
    new (mailboxes[rank]) Mailbox;
    check_mpi(MPI_Barrier(comm), "MPI_Barrier");
  }
};

Communicator::Communicator(Messenger& messenger) : messenger_(messenger), mpi_(std::make_unique<Mpi>()) {
  if (messenger.size() == 1) return;
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &mpi_->comm), "MPI_Comm_dup");
  describe_hosts();
}

Communicator::Communicator(Communicator& parent, int color, int key)
    : messenger_(parent.messenger_), mpi_(std::make_unique<Mpi>()) {
  if (parent.size() == 1) return;
  // The calls below block without watching for failures, so first see that everyone is here.
  parent.barrier("the other ranks to form groups");
  const Watchdog::Wait waiting(messenger_.watchdog(), "MPI to form groups");
  check_mpi(MPI_Comm_split(parent.mpi_->comm, color, key, &mpi_->comm), "MPI_Comm_split");
  describe_hosts();
}

void Communicator::describe_hosts() {
  check_mpi(MPI_Comm_rank(mpi_->comm, &rank_), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(mpi_->comm, &size_), "MPI_Comm_size");
  MPI_Comm host = MPI_COMM_NULL;
  int lowest = 0;
  check_mpi(MPI_Comm_split_type(mpi_->comm, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host),
            "MPI_Comm_split_type");
  check_mpi(MPI_Allreduce(&rank_, &lowest, 1, MPI_INT, MPI_MIN, host), "MPI_Allreduce");
  check_mpi(MPI_Comm_free(&host), "MPI_Comm_free");
  const auto gather = [&](int mine) {
    std::vector<int> all(size_);
    check_mpi(MPI_Allgather(&mine, 1, MPI_INT, all.data(), 1, MPI_INT, mpi_->comm), "MPI_Allgather");
    return all;
  };
  hosts_ = gather(lowest);
  world_ranks_ = gather(messenger_.rank());
  parts_.resize(size_);
  if (size_ > 1 && std::ranges::max(hosts_) == 0) mpi_->share_memory(rank_, size_);
}

Communicator::~Communicator() {
  if (mpi_->comm == MPI_COMM_NULL) return;
  if (std::uncaught_exceptions() > 0) {
    // Freeing is collective and the others may never come. MPI may also still be reading the messages.
    [[maybe_unused]] const Mpi* const kept_until_exit = mpi_.release();
    return;
  }
  const Watchdog::Wait waiting(messenger_.watchdog(), "the other ranks to finish");
  bool clean = true;
  for (Outgoing& sent : mpi_->outgoing) {
    clean &= MPI_Waitall(sent.pieces.size(), sent.pieces.data(), MPI_STATUSES_IGNORE) == MPI_SUCCESS;
  }
  if (mpi_->window != MPI_WIN_NULL) clean &= MPI_Win_free(&mpi_->window) == MPI_SUCCESS;
  clean &= MPI_Comm_free(&mpi_->comm) == MPI_SUCCESS;
  if (!clean) log::warn("MPI could not free a group of ranks");
}

void Communicator::exchange(const void* mine, int64_t bytes) {
  if (mpi_->mailboxes.empty()) {
    mpi_->gathered.resize(size_ * kExchangeBytes);
    std::memcpy(mpi_->gathered.data() + rank_ * bytes, mine, bytes);
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, mpi_->gathered.data(), bytes, MPI_BYTE,
                             mpi_->comm, &request),
              "MPI_Iallgather");
    messenger_.wait(request, "data from the ranks on other hosts");
    for (int peer = 0; peer < size_; ++peer) parts_[peer] = mpi_->gathered.data() + peer * bytes;
    return;
  }
  const uint64_t round = ++mpi_->round;
  std::memcpy(mpi_->mailboxes[rank_]->buffers[round % 2], mine, bytes);
  mpi_->mailboxes[rank_]->round.store(round, std::memory_order_release);
  for (int peer = 0; peer < size_; ++peer) {
    const Mailbox* box = mpi_->mailboxes[peer];
    messenger_.wait_until([box, round] { return box->round.load(std::memory_order_acquire) >= round; },
                          "data from rank", world_ranks_[peer]);
    parts_[peer] = box->buffers[round % 2];
  }
}

void Communicator::all_reduce_sum(float* values, int64_t count) {
  constexpr int64_t kPiece = kExchangeBytes / sizeof(float);
  for (int64_t first = 0; size_ > 1 && first < count; first += kPiece) {
    const int64_t length = std::min(kPiece, count - first);
    float* sum = values + first;
    exchange(sum, length * sizeof(float));
    for (int peer = 1; peer < size_; ++peer) {
      const float* before = peer == 1 ? reinterpret_cast<const float*>(parts_[0]) : sum;
      const auto* part = reinterpret_cast<const float*>(parts_[peer]);
#pragma omp simd
      for (int64_t i = 0; i < length; ++i) sum[i] = before[i] + part[i];
    }
  }
}

void Communicator::all_gather(const void* mine, void* everyones, int64_t bytes) {
  if (size_ == 1) {
    std::memmove(everyones, mine, bytes);
    return;
  }
  for (int64_t first = 0; first < bytes; first += kExchangeBytes) {
    const int64_t length = std::min(kExchangeBytes, bytes - first);
    exchange(static_cast<const std::byte*>(mine) + first, length);
    for (int peer = 0; peer < size_; ++peer) {
      std::memcpy(static_cast<std::byte*>(everyones) + peer * bytes + first, parts_[peer], length);
    }
  }
}

std::vector<std::string> Communicator::all_gather(std::string_view mine) {
  std::vector<size_t> sizes(size_);
  const size_t my_size = mine.size();
  all_gather(&my_size, sizes.data(), sizeof(size_t));
  const size_t longest = std::ranges::max(sizes);
  std::string padded(mine);
  padded.resize(longest);
  std::string joined(longest * size_, '\0');
  all_gather(padded.data(), joined.data(), longest);
  std::vector<std::string> all(size_);
  for (int peer = 0; peer < size_; ++peer) all[peer] = joined.substr(peer * longest, sizes[peer]);
  return all;
}

void Communicator::broadcast(void* data, int64_t bytes) {
  for (int64_t first = 0; size_ > 1 && first < bytes; first += kLargestMessage) {
    char* piece = static_cast<char*>(data) + first;
    std::string& transit = mpi_->transit.assign(piece, std::min(kLargestMessage, bytes - first));
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Ibcast(transit.data(), transit.size(), MPI_BYTE, 0, mpi_->comm, &request), "MPI_Ibcast");
    if (rank_ > 0) {
      messenger_.wait(request, "a broadcast from rank", world_ranks_[0]);
    } else if (size_ == 2) {
      messenger_.wait(request, "a broadcast to be taken by rank", world_ranks_[1]);
    } else {
      // MPI does not say which of them is late.
      messenger_.wait(request, "a broadcast to be taken by the ranks up to", world_ranks_.back());
    }
    std::ranges::copy(transit, piece);
  }
}

void Communicator::broadcast(std::string& bytes) {
  size_t size = bytes.size();
  broadcast(&size, sizeof(size));
  bytes.resize(size);
  broadcast(bytes.data(), size);
}

void Communicator::barrier(const char* phase) {
  if (size_ == 1) return;
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(mpi_->comm, &request), "MPI_Ibarrier");
  messenger_.wait(request, phase);
}

void Communicator::send(int to, std::string message) {
  mpi_->forget_sent();
  Outgoing& out = mpi_->outgoing.emplace_back(Outgoing{std::move(message)});
  const char* piece = out.message.data();
  int64_t bytes = std::ssize(out.message) % kLargestMessage;
  for (int to_follow = std::ssize(out.message) / kLargestMessage; to_follow >= 0; --to_follow) {
    MPI_Request& request = out.pieces.emplace_back(MPI_REQUEST_NULL);
    check_mpi(MPI_Isend(piece, bytes, MPI_BYTE, to, to_follow, mpi_->comm, &request), "MPI_Isend");
    piece += std::exchange(bytes, kLargestMessage);
  }
}

void Communicator::send_now(int to, std::string message) {
  send(to, std::move(message));
  for (MPI_Request& request : mpi_->outgoing.back().pieces) {
    messenger_.wait(request, "a message to be taken by rank", world_ranks_[to]);
  }
}

std::optional<std::string> Communicator::try_receive(int from) {
  int arrived = 0;
  MPI_Status first;
  check_mpi(MPI_Iprobe(from, MPI_ANY_TAG, mpi_->comm, &arrived, &first), "MPI_Iprobe");
  if (!arrived) return std::nullopt;
  int bytes = 0;
  check_mpi(MPI_Get_count(&first, MPI_BYTE, &bytes), "MPI_Get_count");
  mpi_->transit.resize(bytes + first.MPI_TAG * kLargestMessage);
  char* piece = mpi_->transit.data();
  for (int to_follow = first.MPI_TAG; to_follow >= 0; --to_follow) {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Irecv(piece, bytes, MPI_BYTE, from, to_follow, mpi_->comm, &request), "MPI_Irecv");
    messenger_.wait(request, "the rest of a message from rank", world_ranks_[from]);
    piece += std::exchange(bytes, kLargestMessage);
  }
  return std::move(mpi_->transit);
}

std::string Communicator::receive(int from) {
  std::optional<std::string> message;
  messenger_.wait_until([&] { return (message = try_receive(from)).has_value(); }, "a message from rank",
                        world_ranks_[from]);
  return std::move(*message);
}

}  // namespace lockstep
