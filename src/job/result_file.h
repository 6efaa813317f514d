#pragma once

#include "job/job_input.h"
#include "job/pending_results.h"
#include "job/resume_state.h"

namespace lockstep {

enum class IfExists { Refuse, Overwrite, Resume };

// What the files that a job keeps beside its output add to the output's name.
inline constexpr const char* kStateSuffix = ".resume";
inline constexpr const char* kPendingSuffix = ".pending";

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

  // Checks that job against `identity`, and its written results against `input`, which it advances past them.
  KeptResults review(const JobIdentity& identity, JobInput& input);
  // Drops all that review() did not keep, and adds to `kept` the results that waited. For a new job, call it
  // only once that is sure to start.
  PendingResults begin(const ResumeState& state, KeptResults& kept);

  void append(std::string_view lines);
  // Throws unless the file still has its name, and all that was appended.
  void sync();

 private:
  void lock() const;
  std::filesystem::path beside(const char* suffix) const { return file_.path().string() + suffix; }
  [[noreturn]] void refuse_to_resume(std::string_view reason) const;

  bool remove_if_unused_;
  File file_;
  bool resumable_;
  std::optional<ResumeState> earlier_;
  int64_t bytes_ = 0;
  int64_t synced_bytes_ = 0;
};

}  // namespace lockstep
