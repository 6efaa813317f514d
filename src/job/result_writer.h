#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "job/result_file.h"

namespace lockstep {

// What this run has finished, whether it is in the output yet or waits for its turn.
struct Finished {
  int64_t results = 0;
  int64_t errors = 0;
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
};

// Formats results on a thread of its own, and writes each as soon as all before it are written. About once a
// second it moves those that must still wait to `pending`, and syncs both files.
class ResultWriter {
 public:
  ResultWriter(ResultFile& output, PendingResults pending, ResultFormat format, int64_t first_position);
  ~ResultWriter();

  void add(Label label, std::vector<Result> results);
  void add(ResultLine line);
  // Passes on what add() was given. Throws if a write has failed.
  void submit();
  // Call it when every request has its result. Returns once all are in the output, and synced.
  void finish();
  // For a job that has failed. Returns once what can be saved is, and the tokenizer is no longer used.
  void close();
  // From any thread, for a process about to end. Saves what was submitted and then writes no more, so no line
  // is torn. Returns how many results are saved, those of earlier runs too. Throws if a write has failed.
  int64_t stop();

  Finished finished() const;
  // Results that were submitted and that the thread has not yet taken, because the disk or a reader is slow.
  int64_t backlog() const;

 private:
  struct Inbox {
    std::vector<std::pair<Label, std::vector<Result>>> results;
    std::vector<ResultLine> lines;
  };
  void work();
  void accept(ResultLine line);
  void write_ready();
  void set_aside();
  void save();

  ResultFile& output_;
  const ResultFormat format_;
  Inbox added_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Inbox> submitted_;
  int64_t backlog_ = 0;
  Finished finished_;
  bool closing_ = false;
  bool ended_ = false;
  std::exception_ptr failure_;
  std::atomic<bool> stopping_ = false;
  std::atomic<int64_t> saved_;

  // The thread's own.
  int64_t next_position_;
  std::map<int64_t, ResultLine> unwritten_;  // By position.
  int64_t unwritten_bytes_ = 0;
  PendingResults pending_;
  std::thread thread_;
};

}  // namespace lockstep
