#pragma once

#include "engine/run_options.h"
#include "job/progress.h"
#include "job/result_file.h"
#include "job/summary.h"
#include "parallel/world.h"

namespace lockstep {

struct JobOptions {
  std::string input;                  // A file, or "-" for standard input.
  std::optional<std::string> prompt;  // In place of an input: one request.
  bool prompt_is_message = false;     // From the user, in a chat.
  std::string output;                 // A file, or "-" for standard output; empty if the user named neither.
  std::string summary;                // A file, or empty.
  IfExists if_exists = IfExists::Refuse;
  std::optional<Shard> shard;
  // Among this many requests, those that share a prefix run together. If negative, the job chooses.
  int64_t look_ahead = -1;
  FieldDefaults defaults;
  ChatOptions chat;         // Its time is set by the job.
  std::string served_name;  // What results call the model, in place of its folder or hub name.
  ProgressStyle progress = ProgressStyle::Auto;

  bool resumes() const { return if_exists == IfExists::Resume || if_exists == IfExists::RetryErrors; }
};

// Collective. Answers each request of the input with one line of the output, in order. Only rank 0 touches
// either, and only its summary is filled in.
JobSummary run_job(World& world, const RunOptions& run, const JobOptions& job);

// For a run that cannot be resumed, and so has no earlier date to keep.
ChatOptions chat_as_of_now(const JobOptions& job);

// The request that stands for job.prompt, as a line of JSON.
std::string request_for_prompt(const JobOptions& job);

// Collective. Passes the text of job.prompt's completions to `print` on rank 0, as it comes.
void run_prompt(World& world, const RunOptions& run, const JobOptions& job,
                const std::function<void(std::string_view)>& print);

}  // namespace lockstep
