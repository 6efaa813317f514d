#pragma once

#include "job/job_input.h"
#include "job/pending_results.h"
#include "job/resume_state.h"
#include "job/tally.h"

namespace lockstep {

enum class IfExists { Refuse, Overwrite, Resume, RetryErrors };

// What the files that a job keeps beside its output add to the output's name.
inline constexpr const char* kStateSuffix = ".resume";
inline constexpr const char* kPendingSuffix = ".pending";
inline constexpr const char* kHashesSuffix = ".hashes";

// Whether there is a line of results, and it was written to its end. A kill tears the last one, and a power
// cut may leave zeros where the unsynced ones were.
bool is_whole(const std::optional<Line>& line);

// The results that a job keeps from its earlier attempts.
struct KeptResults {
  std::vector<bool> answered;  // By place.
  Tally tally;
  int64_t retried = 0;  // Error records that are dropped, to run their requests again.

  bool has(int64_t place) const { return place < std::ssize(answered) && answered[place]; }
  void add(int64_t place, const Outcome& outcome);
};

// Where results go: a locked file, or a stream that cannot be resumed.
class ResultFile {
 public:
  // Locks the file and refuses early what it must, but changes nothing yet. An empty path is standard output.
  ResultFile(const std::filesystem::path& path, IfExists if_exists);
  ResultFile(const ResultFile&) = delete;
  ~ResultFile();

  bool resumable() const { return resumable_; }
  // The output's, if it is resumable; otherwise empty.
  std::filesystem::path folder() const;
  // The state of the job that is resumed, if it left any results.
  const std::optional<ResumeState>& earlier() const { return earlier_; }

  // Of earlier attempts at this very job, if they left no result.
  Work fruitless_work(const JobIdentity& identity) const;

  // Checks that job against `identity`, and its results against `input`, which it may advance past them.
  KeptResults review(const JobIdentity& identity, JobInput& input);
  // For --retry-errors: throws unless the lines of `input` that have a kept result are as they were.
  void check_corrections(JobInput& input, const KeptResults& kept) const;
  // Drops all that review() did not keep, and returns the results that must wait for an earlier one. For a
  // new job, call it only once that is sure to start. `hashes`, if any, must outlive this.
  PendingResults begin(const ResumeState& state, const KeptResults& kept, const LineHashes* hashes = nullptr);

  // Call it before an error record is written anywhere, so that its line can be corrected later.
  void prepare_for_retry();
  void record_work(const Work& work);  // Of all attempts.

  void append(std::string_view lines);
  // Throws unless the file still has its name, and all that was appended.
  void sync();

 private:
  void lock() const;
  void review_output(JobInput& input, KeptResults& kept);
  void read_earlier_side_file(const PendingResults::Visitor& visit) const;
  void set_aside(const KeptResults& kept, PendingResults& pending) const;
  std::filesystem::path beside(const char* suffix) const { return file_.path().string() + suffix; }
  [[noreturn]] void refuse_to_resume(std::string_view reason) const;

  bool remove_if_unused_;
  File file_;
  bool resumable_;
  bool retries_;
  std::optional<ResumeState> earlier_;
  ResumeState state_;
  const LineHashes* unsaved_hashes_ = nullptr;
  int64_t reviewed_ = 0;  // Whole lines that the output had.
  int64_t staying_ = 0;   // Those of them that stay: all, or those before the first that is retried.
  int64_t bytes_ = 0;
  int64_t synced_bytes_ = 0;
};

}  // namespace lockstep
