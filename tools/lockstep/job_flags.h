#pragma once

#include "cli/program.h"
#include "job/job.h"

namespace lockstep {

// One for each field of a request, and --json-schema and --chat-template.
void add_request_flags(Command& command, JobOptions& job);
void add_progress_flag(Command& command, ProgressStyle& style);

}  // namespace lockstep
