#pragma once

#include <map>

#include "protocol/result_line.h"

namespace lockstep {

// All that a job's results depend on, by the name that a user would know each by.
using JobIdentity = std::map<std::string, std::string>;

// What "<output>.resume" holds. docs/requests.md describes its versions.
struct ResumeState {
  static constexpr int kVersion = 2;

  int version = kVersion;  // Says how the identity was taken.
  JobIdentity job;
  JobStamp stamp;
  LineEnds line_ends = LineEnds::Usual;
  int64_t utc_offset =
      0;  // Of the time zone in which the job began, for the dates that chat templates write.
};

// Reads every version. One of version 1 names no model, and counts as created when its file was written.
ResumeState read_resume_state(const std::filesystem::path& path);
void write_resume_state(const std::filesystem::path& path, const ResumeState& state);

// Such as "--seed has changed. It was 0, and is now 1". Empty if nothing has.
std::string first_change(const JobIdentity& before, const JobIdentity& now);

}  // namespace lockstep
