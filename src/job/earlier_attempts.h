#pragma once

#include "job/job_input.h"
#include "job/pending_results.h"
#include "job/resume_state.h"
#include "job/tally.h"

namespace lockstep {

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

  int64_t output_lines = 0;   // Whole lines that the output had.
  int64_t staying_lines = 0;  // Those of them that stay: all, or those before the first that is retried.
  int64_t staying_bytes = 0;

  bool has(int64_t place) const { return place < std::ssize(answered) && answered[place]; }
  void add(int64_t place, const Outcome& outcome);
};

// What earlier attempts at a job left in its output and beside it. This only reads those files, whose lock a
// ResultFile must hold.
class EarlierAttempts {
 public:
  // Throws unless the output has a resume state. If `retries`, error records are not kept.
  EarlierAttempts(std::filesystem::path output, bool retries);

  const ResumeState& state() const { return state_; }

  // Checks their job against `identity`, and their results against `input`, which it may advance past them.
  KeptResults review(const JobIdentity& identity, JobInput& input) const;
  // For --retry-errors: throws unless the lines of `input` that have a kept result are as they were.
  void check_corrections(JobInput& input, const KeptResults& kept) const;
  // Gives `keep` each kept result that does not stay in the output, once.
  void visit_displaced(const KeptResults& kept, const PendingResults::Visitor& keep) const;

 private:
  void review_output(JobInput& input, KeptResults& kept) const;
  void read_side_file(const PendingResults::Visitor& visit) const;
  std::string beside(const char* suffix) const { return output_.string() + suffix; }
  [[noreturn]] void refuse_to_resume(std::string_view reason) const;

  std::filesystem::path output_;
  bool retries_;
  ResumeState state_;
};

}  // namespace lockstep
