#pragma once

#include "job/repeated_ids.h"
#include "job/resume_state.h"
#include "job/tally.h"
#include "parallel/layout.h"

namespace lockstep {

// What a job ran, and on what.
struct JobSetting {
  std::string model;     // As the user named it.
  std::string revision;  // A hub model's commit; otherwise empty.
  std::string device;
  std::string dtype;
  std::string kv_dtype;
  std::string quantization;
  LayoutSizes layout;
  std::string shard;                // Or empty.
  int64_t device_memory_bytes = 0;  // What rank 0 planned on its GPU.
};

struct JobSummary {
  bool finished = false;
  Tally tally;          // Of all attempts' results.
  int64_t resumed = 0;  // Those that earlier attempts made.
  Repeats repeats;
  Work earlier_attempts;
  Work this_attempt;  // Over all replicas.
  JobSetting setting;

  Work work() const { return earlier_attempts + this_attempt; }
  void log() const;  // Of a job that has finished.
};

// The file that --summary names.
class SummaryFile {
 public:
  // Refuses a file that holds anything but an earlier summary. It empties that, so that a job which fails or
  // is killed leaves no earlier success behind.
  explicit SummaryFile(const std::filesystem::path& path);

  void write(const JobSummary& summary) const;

 private:
  File file_;
  bool replaces_;  // Unlike a stream, which is added to.
};

}  // namespace lockstep
