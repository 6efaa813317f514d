#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "core/units.h"
#include "job/result_file.h"
#include "job/result_sink.h"

namespace lockstep {

// Formats results on a thread of its own, and writes each as soon as all before it are written. About once a
// second it moves those that must still wait to `pending`, and syncs both files. Once requests start out of
// order most results must wait, so they are then moved at once, and a kill finds none of them in memory.
class ResultWriter final : public ResultSink {
 public:
  ResultWriter(ResultFile& output, PendingResults pending, ResultFormat format, const Tally& kept);
  ~ResultWriter() override;

  void note_start(int64_t place);  // Call it for each request as it starts, before add().
  void add(Label label, std::vector<Result> results) override;
  void add(ResultLine line) override;
  // Passes on what add() was given, and the work of all attempts so far. Throws if a write has failed, or if
  // the job's first requests have all failed.
  void submit(const Work& work);
  // Call it when every request has its result. Returns once all are in the output, and synced.
  void finish();
  // For a job that has failed. Returns once what can be saved is, and the tokenizer is no longer used.
  void close();
  // From any thread, for a process about to end. Saves what was submitted and then writes no more, so no line
  // is torn. Returns how many results are saved, those of earlier runs too. Throws if a write has failed.
  int64_t stop();

  Tally tally() const;  // Of all finished results, kept or new, and written or waiting.
  // Results that were submitted and that the thread has not yet taken, because the disk or a reader is slow.
  int64_t backlog() const;
  ResultCounts counts() const;  // The tally's, which are quicker to copy.

 private:
  struct Inbox {
    std::vector<int64_t> started;  // Places, of the first requests only.
    std::vector<std::pair<Label, std::vector<Result>>> results;
    std::vector<ResultLine> lines;
  };
  void work();
  void note_error(const ResultLine& line);
  void accept(ResultLine line);
  void write_ready();
  void set_aside();
  void save(bool last);

  ResultFile& output_;
  const ResultFormat format_;
  Inbox added_;
  int64_t started_ = 0;
  std::optional<int64_t> last_started_;  // Its place.

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Inbox> submitted_;
  int64_t backlog_ = 0;
  Tally tally_;  // Only the thread changes it.
  std::optional<Work> work_;
  bool closing_ = false;
  bool ended_ = false;
  std::exception_ptr failure_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> starts_out_of_order_ = false;
  std::atomic<int64_t> saved_;

  // The thread's own.
  const int64_t kept_errors_;
  const bool is_first_attempt_;      // That has results. A later one has been told to go on, whatever fails.
  std::set<int64_t> first_started_;  // Their places.
  int64_t failed_at_start_ = 0;
  double work_recorded_at_ = now_seconds();
  int64_t next_place_;
  std::map<int64_t, ResultLine> unwritten_;  // By place.
  int64_t unwritten_bytes_ = 0;
  PendingResults pending_;
  std::thread thread_;
};

}  // namespace lockstep
