#pragma once

#include "job/prefix_order.h"
#include "job/request_reader.h"

namespace lockstep {

// Keeps a window of the input's next requests, which a thread of its own fills, and hands them out in
// PrefixOrder's order. It decides when they may start: one that starts before the window is full may have
// relatives that are not yet read, for which its prefix is computed again.
class LookAhead {
 public:
  struct Size {
    int64_t lines = 0;
    int64_t bytes = 0;
  };

  // `answered` is as for RequestReader. It looks ahead by `lines`, and with 0 keeps the input's order.
  LookAhead(JobInput& input, const RequestParser& parser, std::vector<bool> answered, int replicas,
            int64_t lines);
  ~LookAhead();

  // The lines that the replica should start now, if any. `idle` says that no replica has work. Throws if the
  // input could not be read, once all the lines before the fault are answered.
  std::vector<ParsedLine> take(int replica, bool idle);
  void wait_for_a_line(double seconds);
  bool exhausted() const;

 private:
  void fill();
  bool holds(const Size& size) const;  // This and the next need mutex_ held.
  bool may_start(bool idle);

  const bool is_stream_;
  const Size least_;  // A window that was full gives out requests until it holds less than this.
  const Size most_;
  const double began_at_;
  RequestReader reader_;

  mutable std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  PrefixOrder order_;
  bool is_stocked_ = false;  // It has been full, and has held least_ since.
  double last_added_at_ = 0;
  std::optional<double> held_since_;  // When a stream's lines began to wait although the replicas were idle.
  bool ended_ = false;
  bool closing_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace lockstep
