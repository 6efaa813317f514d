#pragma once

#include "job/earlier_attempts.h"

namespace lockstep {

enum class IfExists { Refuse, Overwrite, Resume, RetryErrors };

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
  // Only for a job that is resumed, and that left any results.
  const std::optional<EarlierAttempts>& earlier() const { return earlier_; }

  // Of earlier attempts at this very job, if they left no result.
  Work fruitless_work(const JobIdentity& identity) const;

  // Drops all that is not `kept`, and returns the results that must wait for an earlier one. For a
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
  std::filesystem::path beside(const char* suffix) const { return file_.path().string() + suffix; }

  bool remove_if_unused_;
  File file_;
  bool resumable_;
  std::optional<EarlierAttempts> earlier_;
  ResumeState state_;
  const LineHashes* unsaved_hashes_ = nullptr;
  int64_t bytes_ = 0;
  int64_t synced_bytes_ = 0;
};

}  // namespace lockstep
