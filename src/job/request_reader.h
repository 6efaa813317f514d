#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "job/job_input.h"

namespace lockstep {

// Reads, parses and tokenizes a little way ahead of take(), on a thread of its own. From the first chat
// on there are several, so that some tokenize while one waits for the template's process.
class RequestReader {
 public:
  // Passes over the places that are true in `answered`, which may be shorter than the input.
  RequestReader(JobInput& input, const RequestParser& parser, std::vector<bool> answered);
  ~RequestReader();

  // Waits up to `seconds` for the next request. Throws if the input could not be read.
  std::optional<ParsedLine> take(double seconds);
  bool exhausted() const { return exhausted_; }
  bool is_parsing();  // From any thread. Whether it has read a line that take() has not come to.

 private:
  // A request's slot in the order, which it takes before it is parsed.
  struct Slot {
    size_t line_bytes = 0;
    std::optional<ParsedLine> parsed;
    bool failed = false;
  };

  void start_thread();  // With mutex_ held.
  void read();
  Slot* claim_next(std::optional<InputLine>& request);  // Null at the end.

  JobInput& input_;
  const RequestParser& parser_;
  const std::vector<bool> answered_;
  std::deque<ParsedLine> taken_;  // take() fetches all that are ready at once, so it seldom locks.
  bool exhausted_ = false;

  std::mutex reading_;  // Held from reading a line until it has its slot.
  bool input_ended_ = false;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::deque<Slot> slots_;
  size_t bytes_ = 0;  // Of their lines.
  int running_ = 0;   // Threads.
  bool closing_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> threads_;
};

}  // namespace lockstep
