#pragma once

#include <map>

#include "protocol/result_line.h"

namespace lockstep {

// All that a job's results depend on, by the name that a user would know each by.
using JobIdentity = std::map<std::string, std::string>;

inline constexpr const char* kInputItem = "the input";
inline constexpr const char* kStreamInput = "a stream";  // Its value, where the input is no file.
inline constexpr const char* kModelItem = "the model";

// What the engine did in one attempt at a job, or in several together.
struct Work {
  int64_t attempts = 0;
  double seconds = 0;  // Without loading.
  // Of the results that were finished in that time.
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t steps = 0;
  int64_t computed_tokens = 0;
  int64_t prefix_hit_tokens = 0;
  int64_t preemptions = 0;
  int64_t guessed_tokens = 0;
  int64_t accepted_tokens = 0;
  int64_t peak_memory_bytes = 0;  // Rank 0's resident memory.

  Work operator+(const Work& more) const;
  double per_second(int64_t count) const { return seconds > 0 ? count / seconds : 0; }
};

// What "<output>.resume" holds. docs/long-jobs.md describes its versions.
struct ResumeState {
  static constexpr int kVersion = 2;

  int version = kVersion;  // Says how the identity was taken.
  JobIdentity job;
  JobStamp stamp;
  LineEnds line_ends = LineEnds::Usual;
  int64_t utc_offset = 0;  // Of the time zone in which the job began, for the dates in chat templates.
  int64_t requests = 0;    // In the whole input, even for a shard.
  // While the model's files have this stamp, they need not be read to know that they are the same.
  std::string model_files;
  Work work;
};

// Reads every version. One of version 1 names no model, and counts as created when its file was written.
ResumeState read_resume_state(const std::filesystem::path& path);
void write_resume_state(const std::filesystem::path& path, const ResumeState& state);

// Such as "--seed has changed. It was 0, and is now 1". Empty if nothing has.
std::string first_change(const JobIdentity& before, const JobIdentity& now);

}  // namespace lockstep
