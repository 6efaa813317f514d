#include "job/job_leader.h"

#include <ctime>

#include "core/error.h"
#include "core/log.h"
#include "core/resource_limits.h"
#include "job/job_identity.h"
#include "job/replicas.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Reading stops while this many batches of results wait for the writer's thread.
constexpr int64_t kBatchesUnwritten = 4;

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
      {"the output's side file", beside_output(kPendingSuffix)}};
  for (const auto* a = files; a != std::end(files); ++a) {
    for (const auto* b = a + 1; b != std::end(files); ++b) {
      if (same_file(a->second, b->second))
        fail_usage("{} and {} are the same file, {}", a->first, b->first, b->second);
    }
  }
}

// Dispatches up to `most` requests while there is room for them, and returns how many. An idle engine waits a
// little for the reader, so that its first step is full; but not for a stream that has already given it
// something to do.
int64_t feed(RequestReader& reader, Dispatcher& dispatcher, int64_t most, bool idle, bool stream) {
  int64_t dispatched = 0;
  for (; dispatcher.has_room() && dispatched < most; ++dispatched) {
    const bool patient = idle && (!stream || dispatcher.all_answered());
    std::optional<ParsedLine> item = reader.take(patient ? 0.02 : 0);
    if (!item) break;
    dispatcher.dispatch(std::move(*item));
    idle = idle && !stream;
  }
  return dispatched;
}

}  // namespace

JobLeader::JobLeader(World& world, const JobOptions& job, RunOptions& run) : world_(world), job_(job) {
  std::optional<File> input;
  if (!job.prompt) input = job.input == "-" ? File::standard_input() : File::open_for_reading(job.input);
  const std::string output = job.output == "-" ? "" : job.output;
  check_distinct(job, output);
  if (job.if_exists == IfExists::Resume && input && !input->is_regular()) {
    fail_usage("--resume needs --input to name an ordinary file, to check that it has not changed");
  }
  output_.emplace(output, job.if_exists);
  if (!job.summary.empty()) summary_file_.emplace(job.summary);

  state_.stamp = {std::time(nullptr), run.model.empty() ? run.preset : run.model};
  if (!job.served_name.empty()) state_.stamp.model = job.served_name;
  state_.utc_offset = TemplateTime::local(state_.stamp.created).utc_offset;
  const std::optional<ResumeState>& earlier = output_->earlier();
  if (earlier) {
    state_.utc_offset = earlier->utc_offset;
    keep_types(earlier->job, run);
    state_.line_ends = earlier->line_ends;
    state_.stamp.created = earlier->stamp.created;
    if (!earlier->stamp.model.empty()) state_.stamp.model = earlier->stamp.model;
  }
  if (input) {
    input_.emplace(std::move(*input), JobInput::Options{state_.line_ends, output_->folder(), !earlier});
  } else {
    input_.emplace(request_for_prompt(job));
  }
  summary_.repeats = input_->repeats();
  rescue_.emplace(world.watchdog(), [this] { return rescue(); });
}

// A file's chats are known beforehand. Error records for all of them would say one thing many times, and
// would stay when the job is resumed. But a model without a template can still run the file's other requests.
void JobLeader::check_chat(ChatModel& chat) const {
  const std::optional<InputDigest>& digest = input_->digest();
  if (!digest || digest->chats == 0) return;
  try {
    chat.start();
  } catch (const Error& error) {
    if (chat.has_template() || digest->chats == digest->requests) throw;
    log::warn("{} chat request(s) will get an error record: {}", digest->chats, error.what());
  }
}

JobStamp JobLeader::review(Session& session, FrontEnd& front) {
  front.parser.check_defaults();
  check_chat(front.chat);
  if (!output_->resumable()) return state_.stamp;
  state_.job = identify_job(session, job_, input_->digest(), front.chat);
  const std::optional<ResumeState>& earlier = output_->earlier();
  kept_ = output_->review(earlier && earlier->version == 1
                              ? as_in_version_1(state_.job, earlier->job, session, job_, *input_->digest())
                              : state_.job,
                          *input_);
  // Resuming destroys nothing, and may take long, so it is done while no rank waits for a step.
  if (earlier) pending_ = output_->begin(state_, kept_);
  return state_.stamp;
}

void JobLeader::lead(Session& session, Engine& engine, const RequestParser& parser) {
  if (!pending_) pending_ = output_->begin(state_, kept_);
  if (kept_.results > 0) log::info("resuming after {} results", kept_.results);
  {
    const std::lock_guard lock(mutex_);
    summary_.resumed = kept_.results;
    summary_.resumed_errors = kept_.errors;
    summary_.device_memory_bytes =
        session.backend().info().capabilities.own_memory ? session.memory_plan().total_bytes() : 0;
    start_ = now_seconds();
    const int64_t written = kept_.results - pending_->count();
    writer_.emplace(*output_, std::move(*pending_), ResultFormat{state_.stamp, session.tokenizer()}, written);
  }
  answer_all(session, engine, parser);
}

void JobLeader::abandon() {
  if (writer_) writer_->close();
}

void JobLeader::answer_all(Session& session, Engine& engine, const RequestParser& parser) {
  const std::optional<InputDigest>& digest = input_->digest();
  const int64_t most_unwritten =
      kBatchesUnwritten * session.memory_plan().scheduler.limits.runs * session.layout().sizes().replicas;
  RequestReader reader(*input_, parser, std::move(kept_.answered));
  Dispatcher dispatcher(session, engine, *writer_);
  Progress progress(job_.progress, kept_.results, digest ? std::optional(digest->requests) : std::nullopt);
  const auto note_stats = [&] {
    const std::lock_guard lock(mutex_);
    summary_.engine = dispatcher.stats();
  };
  while (!reader.exhausted() || !dispatcher.all_answered()) {
    const int64_t dispatched =
        feed(reader, dispatcher, most_unwritten - writer_->backlog(), engine.idle(), !digest);
    if (engine.idle() && dispatched == 0) {
      world_.check_peers();
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
    engine.step();
    dispatcher.exchange();
    writer_->submit();
    note_stats();
    if (progress.due()) progress.show(writer_->finished().results, summary_.engine.generated_tokens);
  }
  dispatcher.dismiss();
  note_stats();
}

JobSummary JobLeader::summarize() const {
  JobSummary summary = summary_;
  if (writer_) summary.this_run = writer_->finished();
  if (start_) summary.seconds = now_seconds() - *start_;
  summary.peak_memory_bytes = peak_resident_bytes();
  return summary;
}

JobSummary JobLeader::finish() {
  writer_->finish();
  JobSummary summary = summarize();
  input_->finish();
  output_->sync();
  rescue_.reset();
  summary.finished = true;
  summary.repeats = input_->repeats();
  if (summary_file_) summary_file_->write(summary);
  return summary;
}

std::string JobLeader::rescue() {
  mutex_.lock();  // For good: the process is about to end, and the main thread must not go on meanwhile.
  try {
    const std::string saved = writer_ ? fmt::format("{} results are saved", writer_->stop()) : "";
    if (summary_file_) summary_file_->write(summarize());
    const bool can_resume = writer_ && output_->resumable() && input_->digest();
    return saved + (can_resume ? "; run again with --resume to finish" : "");
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace lockstep
