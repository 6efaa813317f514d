#pragma once

#include "cli/program.h"
#include "job/job.h"

namespace lockstep {

// The flags of `vllm run-batch` that are more than another name for one of ours. Its flags for the rank
// layout set `starts_ranks`, since vLLM needs no launcher.
void add_vllm_flags(Command& command, RunOptions& run, JobOptions& job, bool& starts_ranks);

}  // namespace lockstep
