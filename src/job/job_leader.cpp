#include "job/job_leader.h"

#include <algorithm>
#include <ctime>

#include "checkpoint/hub.h"
#include "core/error.h"
#include "core/log.h"
#include "core/resource_limits.h"
#include "job/job_identity.h"
#include "job/replicas.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// No request starts while this many batches of results wait for the writer's thread.
constexpr int64_t kBatchesUnwritten = 4;
constexpr int64_t kUsualLookAhead = 32768;

bool same_file(const std::string& a, const std::string& b) {
  if (a.empty() || b.empty()) return false;
  if (!fs::exists(a)) return fs::weakly_canonical(fs::absolute(a)) == fs::weakly_canonical(fs::absolute(b));
  return fs::is_regular_file(a) && fs::exists(b) && fs::equivalent(a, b);
}

void check_distinct(const JobOptions& job, const std::string& output) {
  const auto beside_output = [&](const char* suffix) { return output.empty() ? "" : output + suffix; };
  const std::pair<const char*, std::string> files[] = {
      {"--input", job.input == "-" ? "/dev/stdin" : job.input},
      // A summary that is sent to /dev/stdout is added to the results, and replaces nothing.
      {"--output", output.empty() && !names_a_descriptor(job.summary) ? "/dev/stdout" : output},
      {"--summary", job.summary},
      {"the output's resume state", beside_output(kStateSuffix)},
      {"the output's side file", beside_output(kPendingSuffix)},
      {"the output's line hashes", beside_output(kHashesSuffix)}};
  for (const auto* a = files; a != std::end(files); ++a) {
    for (const auto* b = a + 1; b != std::end(files); ++b) {
      if (same_file(a->second, b->second))
        fail_usage("{} and {} are the same file, {}", a->first, b->first, b->second);
    }
  }
}

// Dispatches about `most` requests at most, while a replica has room and the window has any for it. Returns
// how many.
int64_t feed(LookAhead& ahead, Dispatcher& dispatcher, ResultWriter& writer, int64_t most) {
  const auto feed_one_replica = [&]() -> int64_t {
    for (const int replica : dispatcher.replicas_with_room()) {
      std::vector<ParsedLine> lines = ahead.take(replica, dispatcher.all_answered());
      const int64_t count = std::ssize(lines);
      if (count == 0) continue;
      for (const ParsedLine& line : lines) writer.note_start(line.label.place);
      dispatcher.dispatch(replica, std::move(lines));
      return count;
    }
    return 0;
  };
  int64_t dispatched = 0;
  while (dispatched < most) {
    const int64_t count = feed_one_replica();
    if (count == 0) break;
    dispatched += count;
  }
  return dispatched;
}

JobSetting setting_of(Session& session, const JobOptions& job) {
  const RunOptions& run = session.options();
  const DeviceInfo& device = session.backend().info();
  return {.model = run.model.empty() ? run.preset : run.model,
          .revision = commit_of(session.source().folder()),
          .device = device.description,
          .dtype = std::string(name_of(device.dtype)),
          .kv_dtype = name_of(device.kv_type),
          .quantization = session.info().quantization_under(session.options().quantization),
          .layout = session.layout().sizes(),
          .shard = job.shard ? job.shard->text() : "",
          .device_memory_bytes = device.capabilities.own_memory ? session.memory_plan().total_bytes() : 0};
}

}  // namespace

JobLeader::JobLeader(World& world, const JobOptions& job, RunOptions& run) : world_(world), job_(job) {
  std::optional<File> input;
  if (!job.prompt) input = open_input(job.input);
  const std::string output = job.output == "-" ? "" : job.output;
  check_distinct(job, output);
  // A job that has begun under such a name may end under it.
  if (!job.resumes() || !fs::exists(output + kStateSuffix)) check_output_name(output);
  if (job.resumes() && input && !input->is_regular()) {
    fail_usage("--resume needs --input to name an ordinary file, to check that it has not changed");
  }
  output_.emplace(output, job.if_exists);
  if (!job.summary.empty()) summary_file_.emplace(job.summary);

  state_.stamp = {std::time(nullptr), run.model.empty() ? run.preset : run.model};
  if (!job.served_name.empty()) state_.stamp.model = job.served_name;
  state_.utc_offset = TemplateTime::local(state_.stamp.created).utc_offset;
  const bool is_new = !output_->earlier();
  if (!is_new) {
    const ResumeState& earlier = output_->earlier()->state();
    state_.utc_offset = earlier.utc_offset;
    keep_types(earlier.job, run);
    state_.work = summary_.earlier_attempts = earlier.work;
    state_.line_ends = earlier.line_ends;
    state_.stamp.created = earlier.stamp.created;
    if (!earlier.stamp.model.empty()) state_.stamp.model = earlier.stamp.model;
  }
  if (input) {
    input_.emplace(std::move(*input), JobInput::Options{state_.line_ends, output_->folder(), is_new,
                                                        job.shard.value_or(Shard())});
  } else {
    input_.emplace(request_for_prompt(job));
  }
  if (input_->digest()) state_.requests = input_->digest()->requests;
  summary_.repeats = input_->repeats();
  rescue_.emplace(world.watchdog(), [this] { return rescue(); });
}

JobStamp JobLeader::review(Session& session, FrontEnd& front) {
  front.check_before(*input_);
  {
    const std::lock_guard lock(mutex_);
    summary_.setting = setting_of(session, job_);
  }
  if (!output_->resumable()) return state_.stamp;
  const ResumeState* earlier = output_->earlier() ? &output_->earlier()->state() : nullptr;
  state_.model_files = session.source().files_stamp();
  const bool same_files =
      earlier != nullptr && earlier->model_files == state_.model_files && earlier->job.contains(kModelItem);
  state_.job = identify_job(session, job_, input_->digest(), front.chat,
                            same_files ? earlier->job.at(kModelItem) : "");
  if (earlier != nullptr) {
    review_earlier(session);
  } else if (job_.resumes()) {
    state_.work = output_->fruitless_work(state_.job);
    const std::lock_guard lock(mutex_);
    summary_.earlier_attempts = state_.work;
  }
  return state_.stamp;
}

void JobLeader::review_earlier(Session& session) {
  const EarlierAttempts& attempts = output_->earlier().value();
  const ResumeState& earlier = attempts.state();
  const JobIdentity now =
      earlier.version == 1 ? as_in_version_1(state_.job, earlier.job, session, job_, input_->digest().value())
                           : state_.job;
  if (job_.if_exists == IfExists::RetryErrors) {
    kept_ = attempts.review(as_before_corrections(now, earlier.job), *input_);
    if (now.at(kInputItem) != earlier.job.at(kInputItem)) attempts.check_corrections(*input_, kept_);
  } else {
    kept_ = attempts.review(now, *input_);
  }
  if (earlier.version == 1 && session.options().quantization == Quantization::Int4 &&
      session.info().stored_quantization != "int4") {
    log::warn(
        "this job began with an earlier release's int4, and the rest get today's more exact weights. For one "
        "kind throughout, use --overwrite");
  }
  if (kept_.retried > 0) {
    log::info("running {} failed request(s) again. Meanwhile the results after them wait in {}{}",
              kept_.retried, job_.output, kPendingSuffix);
  }
  // Resuming loses no result, and may take long, so it is done while no rank waits for a step.
  begin_output();
  if (!has_all_results()) return;
  log::info("all {} results are there already, so no weights are loaded", kept_.tally.results);
  start_writer(nullptr);
}

void JobLeader::begin_output() {
  const std::optional<LineHashes>& hashes = input_->line_hashes();
  pending_ = output_->begin(state_, kept_, hashes ? &*hashes : nullptr);
  const std::lock_guard lock(mutex_);
  has_begun_ = true;
  summary_.tally = kept_.tally;
  summary_.resumed = kept_.tally.results;
}

void JobLeader::start_writer(const Tokenizer* tokenizer) {
  const std::lock_guard lock(mutex_);
  writer_.emplace(*output_, std::move(pending_.value()), ResultFormat{state_.stamp, tokenizer}, kept_.tally);
}

bool JobLeader::can_be_resumed() const { return output_->resumable() && input_->digest(); }

std::unique_ptr<LookAhead> JobLeader::start_reading(Session& session, const RequestParser& parser) {
  // Grouping makes most results wait, and those of a stopped job reach its output only if it is resumed.
  const int64_t lines = job_.look_ahead >= 0 ? job_.look_ahead : can_be_resumed() ? kUsualLookAhead : 0;
  return std::make_unique<LookAhead>(*input_, parser, std::move(kept_.answered),
                                     session.layout().sizes().replicas,
                                     session.options().prefix_reuse ? lines : 0);
}

void JobLeader::lead(Session& session, Engine& engine, LookAhead& ahead) {
  if (!pending_) begin_output();
  if (kept_.tally.results > 0) log::info("resuming after {} results", kept_.tally.results);
  start_writer(session.tokenizer());
  {
    const std::lock_guard lock(mutex_);
    start_ = now_seconds();
  }
  answer_all(session, engine, ahead);
}

void JobLeader::abandon() {
  if (writer_) writer_->close();
}

void JobLeader::answer_all(Session& session, Engine& engine, LookAhead& ahead) {
  const int64_t most_unwritten =
      kBatchesUnwritten * session.memory_plan().scheduler.limits.runs * session.layout().sizes().replicas;
  Dispatcher dispatcher(session, engine, *writer_);
  Progress progress(job_.progress, kept_.tally.results, input_->request_count());
  const auto note_stats = [&] {
    const std::lock_guard lock(mutex_);
    stats_ = dispatcher.stats();
  };
  while (!ahead.exhausted() || !dispatcher.all_answered()) {
    if (dispatcher.all_answered()) ahead.wait_for_a_line(0.02);
    const int64_t dispatched = feed(ahead, dispatcher, *writer_, most_unwritten - writer_->backlog());
    if (engine.idle() && dispatched == 0) {
      world_.check_peers();
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
    engine.step();
    dispatcher.exchange();
    note_stats();
    const Work work = work_so_far();
    writer_->submit(summary_.earlier_attempts + work);
    if (!progress.due()) continue;
    // The first leaves out the prompts that still run, and the second those that came from the cache.
    const int64_t wrong_guesses = stats_.guessed_tokens - stats_.accepted_tokens;
    const int64_t prompt_tokens =
        std::max(work.prompt_tokens, stats_.computed_tokens - stats_.generated_tokens - wrong_guesses);
    progress.show(writer_->tally().results - kept_.tally.results, prompt_tokens, stats_.generated_tokens);
  }
  dispatcher.dismiss();
  note_stats();
}

Work JobLeader::work_so_far() const {
  if (!start_) return {};
  const ResultCounts counts = writer_->counts();
  return {.attempts = 1,
          .seconds = now_seconds() - *start_,
          .prompt_tokens = counts.prompt_tokens - kept_.tally.counts.prompt_tokens,
          .completion_tokens = counts.completion_tokens - kept_.tally.counts.completion_tokens,
          .steps = stats_.steps,
          .computed_tokens = stats_.computed_tokens,
          .prefix_hit_tokens = stats_.reused_tokens,
          .preemptions = stats_.preemptions,
          .guessed_tokens = stats_.guessed_tokens,
          .accepted_tokens = stats_.accepted_tokens};
}

JobSummary JobLeader::summarize() const {
  JobSummary summary = summary_;
  if (writer_) summary.tally = writer_->tally();
  summary.this_attempt = work_so_far();
  summary.this_attempt.peak_memory_bytes = peak_resident_bytes();
  return summary;
}

JobSummary JobLeader::finish() {
  writer_->finish();
  JobSummary summary = summarize();
  input_->finish();
  output_->sync();
  rescue_.reset();
  if (start_) output_->record_work(summary.work());
  summary.finished = true;
  summary.repeats = input_->repeats();
  if (summary_file_) summary_file_->write(summary);
  return summary;
}

std::string JobLeader::rescue() {
  mutex_.lock();  // For good: the process is about to end, and the main thread must not go on meanwhile.
  try {
    const std::string saved = writer_ ? fmt::format("{} results are saved", writer_->stop()) : "";
    // Until the earlier results are counted, a summary would say that there are none.
    if (summary_file_ && (has_begun_ || !output_->earlier())) summary_file_->write(summarize());
    return saved + (writer_ && can_be_resumed() ? "; run again with --resume to finish" : "");
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace lockstep
