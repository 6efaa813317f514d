#pragma once

#include <mutex>

#include "job/front_end.h"
#include "job/job.h"
#include "job/look_ahead.h"
#include "job/result_writer.h"

namespace lockstep {

// Rank 0's part in a job: it alone touches the input, the output and the summary. Call these in order.
class JobLeader {
 public:
  // Opens the files before the model is opened, so that a mistake in them shows at once. Sets the types in
  // `run` that a resumed job must keep.
  JobLeader(World& world, const JobOptions& job, RunOptions& run);

  TemplateTime template_time() const { return {state_.stamp.created, state_.utc_offset}; }
  // Checks what would fail many requests alike, and what earlier runs have left against this one.
  JobStamp review(Session& session, FrontEnd& front);
  // Whether earlier attempts have answered every request. If so, call finish() without lead().
  bool has_all_results() const {
    return output_->earlier() && kept_.tally.results == input_->request_count();
  }
  // Call it before the weights load, so that the window fills meanwhile. The parser must outlive the result.
  std::unique_ptr<LookAhead> start_reading(Session& session, const RequestParser& parser);
  // Dispatches the requests to the replicas, and returns once each has its result.
  void lead(Session& session, Engine& engine, LookAhead& ahead);
  // Waits until all results are written. Throws unless the input is still the one that the job began with,
  // and the output is whole.
  JobSummary finish();
  // After a failure, and before the session ends: saves what is finished.
  void abandon();

 private:
  bool can_be_resumed() const;
  void review_earlier(Session& session);
  void begin_output();
  void start_writer(const Tokenizer* tokenizer);
  void answer_all(Session& session, Engine& engine, LookAhead& ahead);
  Work work_so_far() const;
  JobSummary summarize() const;
  std::string rescue();

  World& world_;
  const JobOptions& job_;
  std::optional<ResultFile> output_;
  std::optional<JobInput> input_;
  std::optional<SummaryFile> summary_file_;
  ResumeState state_;
  KeptResults kept_;
  std::optional<PendingResults> pending_;  // Until the writer takes it.

  std::mutex mutex_;  // Over what follows, which the watchdog's thread reads in rescue().
  JobSummary summary_;
  bool has_begun_ = false;
  EngineStats stats_;
  std::optional<double> start_;
  std::optional<ResultWriter> writer_;
  std::optional<Watchdog::Rescue> rescue_;
};

}  // namespace lockstep
