#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "job/job_input.h"

namespace lockstep {

// Reads, parses and tokenizes a bounded way ahead of the engine, on a thread of its own.
class RequestReader {
 public:
  // Passes over the positions that are true in `answered`, which may be shorter than the input.
  RequestReader(JobInput& input, const RequestParser& parser, std::vector<bool> answered);
  ~RequestReader();

  // Waits up to `seconds` for the next request. Throws if the input could not be read.
  std::optional<ParsedLine> take(double seconds);
  bool exhausted() const { return exhausted_; }

 private:
  void read(const RequestParser& parser);

  JobInput& input_;
  const std::vector<bool> answered_;
  std::deque<ParsedLine> taken_;  // The engine's thread takes all that are ready at once, so it seldom locks.
  bool exhausted_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<ParsedLine> ready_;
  size_t ready_bytes_ = 0;
  bool ended_ = false;
  bool closing_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace lockstep
