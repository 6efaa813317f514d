#pragma once

#include "engine/job_size.h"
#include "job/job.h"

// Reading and tokenizing a job's input, without running it.
namespace lockstep {

// Collective. Prints each bad line, the token counts and the memory plan on rank 0, and returns the number of
// bad lines there. It loads no weights, and touches neither the output nor the summary.
int64_t dry_run(World& world, RunOptions run, const JobOptions& job,
                const std::function<void(std::string_view)>& print);

// Collective, and only rank 0's answer is filled in. It prints what it has assumed. `answer_tokens` is the
// expected length of an answer, or 0 if the user named none.
JobSize size_job(World& world, const RunOptions& run, const ModelSource& source, const JobOptions& job,
                 int64_t answer_tokens, const std::function<void(std::string_view)>& print);

}  // namespace lockstep
