#pragma once

#include "engine/engine.h"
#include "job/result_writer.h"

namespace lockstep {

struct JobSummary {
  bool finished = false;
  // The results kept from earlier runs, and the error records among them.
  int64_t resumed = 0;
  int64_t resumed_errors = 0;
  Finished this_run;
  Repeats repeats;
  EngineStats engine;  // Over all replicas.
  double seconds = 0;
  int64_t peak_memory_bytes = 0;    // Rank 0's resident memory.
  int64_t device_memory_bytes = 0;  // What rank 0 planned on its GPU.

  int64_t requests() const { return resumed + this_run.results; }
  int64_t errors() const { return resumed_errors + this_run.errors; }
  double tokens_per_second() const { return seconds > 0 ? this_run.completion_tokens / seconds : 0; }
  std::string text() const;  // Of a job that has finished.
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
