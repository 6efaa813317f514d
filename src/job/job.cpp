#include "job/job.h"

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "core/wire.h"
#include "job/job_leader.h"
#include "job/replicas.h"
#include "text/utf8.h"

namespace lockstep {

LOCKSTEP_WIRE_FIELDS(JobStamp, created, model)

namespace {

// Collective. Gives every rank the value that rank 0 has.
template <class Value>
void share(World& world, Value& value) {
  std::string message = wire::pack(value);
  world.all().broadcast(message);
  value = wire::unpack<Value>(message);
}

}  // namespace

JobSummary run_job(World& world, const RunOptions& run, const JobOptions& job) {
  if (world.under_launcher() && job.output.empty() && !job.prompt && job.input != "-") {
    fail_usage(
        "give --output FILE. The launcher passes standard output on, and reports no failure to write it; "
        "--output - asks for it all the same");
  }
  world.watchdog().set_limit(run.watchdog_seconds);
  std::optional<JobLeader> leader;
  RunOptions options = run;
  world.on_first_rank([&] { leader.emplace(world, job, options); });
  share(world, options.dtype);
  share(world, options.kv_type);

  Session session(world, options);
  ChatOptions chat = job.chat;
  if (leader) chat.time = leader->template_time();
  FrontEnd front(session, job.defaults, chat, is_plain_text(job.input));
  JobStamp stamp;
  world.on_first_rank([&] { stamp = leader->review(session, front); });
  share(world, stamp);
  bool has_all_results = leader && leader->has_all_results();
  share(world, has_all_results);
  const std::unique_ptr<LookAhead> ahead =
      leader && !has_all_results ? leader->start_reading(session, front.parser) : nullptr;
  const auto answer = [&](Engine& engine) {
    if (leader) {
      leader->lead(session, engine, *ahead);
    } else {
      serve_dispatcher(world, session, engine, {stamp, session.tokenizer()});
    }
  };

  JobSummary summary;
  try {
    if (!has_all_results) session.run(answer);
    world.on_first_rank([&] { summary = leader->finish(); });
  } catch (...) {
    if (leader) leader->abandon();
    throw;
  }
  return summary;
}

ChatOptions chat_as_of_now(const JobOptions& job) {
  ChatOptions chat = job.chat;
  chat.time = TemplateTime::local(std::time(nullptr));
  return chat;
}

std::string request_for_prompt(const JobOptions& job) {
  const std::string& text = job.prompt.value();
  text::check_utf8(text, "the text");
  if (!job.prompt_is_message) return json_line({{"prompt", text}});
  return json_line({{"messages", OrderedJson::array({{{"role", "user"}, {"content", text}}})}});
}

void run_prompt(World& world, const RunOptions& run, const JobOptions& job,
                const std::function<void(std::string_view)>& print) {
  if (run.replicas > 1)
    fail_usage("--dp shares out the requests of an --input; one --prompt has no use for it");
  const Fields& fields = job.defaults.fields();
  RunOptions options = run;
  const int64_t sequences = fields.decoding.sequences();
  if (options.max_batch == 0) options.max_batch = std::min<int64_t>(sequences, 64);
  Session session(world, options);
  FrontEnd front(session, job.defaults, chat_as_of_now(job), false);
  ParsedLine parsed;
  if (world.rank() == 0) {
    parsed = front.parser.parse({.line = {.text = request_for_prompt(job)}});
    if (!parsed.label.error.empty()) throw Error(parsed.label.error);
    if (!parsed.label.warning.empty()) log::warn("{}", parsed.label.warning);
  }
  session.run([&](Engine& engine) {
    if (world.rank() != 0) return;
    const bool streams = sequences == 1;
    const double start = now_seconds();
    const std::string echoed = parsed.label.echo ? job.prompt.value() : "";
    Result result;
    engine.submit(
        std::move(parsed.requests[0]), [&](Result&& ended) { result = std::move(ended); },
        streams ? print : nullptr);
    if (streams && result.error.empty()) print(echoed);
    while (!engine.idle()) engine.step();
    if (!result.error.empty()) throw Error(result.error);
    int64_t generated = 0;
    for (const Completion& completion : result.completions) {
      print(streams ? "\n" : echoed + completion.text + "\n");
      generated += std::ssize(completion.tokens);
    }
    const double seconds = now_seconds() - start;
    log::info("done: {} prompt tokens and {} generated in {}, {:.1f} tokens/s",
              parsed.label.prompts[0].length, generated, format_duration(seconds), generated / seconds);
  });
}

}  // namespace lockstep
