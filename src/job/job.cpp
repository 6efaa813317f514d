#include "job/job.h"

#include <algorithm>

#include "core/error.h"
#include "core/log.h"
#include "core/wire.h"
#include "job/job_leader.h"
#include "job/replicas.h"

namespace lockstep {

LOCKSTEP_WIRE_FIELDS(JobStamp, created, model)

namespace {

// Collective, since it needs the memory plan.
RequestParser parser_for(Session& session, const Fields& defaults, bool plain_text) {
  return {defaults, plain_text, {session.tokenizer(), session.request_limits(), session.info().start_token}};
}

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
  const RequestParser parser = parser_for(session, job.defaults.fields(), is_plain_text(job.input));
  JobStamp stamp;
  world.on_first_rank([&] { stamp = leader->review(session); });
  share(world, stamp);

  JobSummary summary;
  try {
    session.run([&](Engine& engine) {
      if (leader) {
        leader->lead(session, engine, parser);
      } else {
        serve_dispatcher(world, session, engine, {stamp, session.tokenizer()});
      }
    });
    world.on_first_rank([&] { summary = leader->finish(); });
  } catch (...) {
    if (leader) leader->abandon();
    throw;
  }
  return summary;
}

void run_prompt(World& world, const RunOptions& run, const std::string& prompt, const Fields& fields,
                const std::function<void(std::string_view)>& print) {
  if (run.replicas > 1)
    fail_usage("--dp shares out the requests of an --input; one --prompt has no use for it");
  RunOptions options = run;
  const int64_t sequences = fields.decoding.sequences();
  if (options.max_batch == 0) options.max_batch = std::min<int64_t>(sequences, 64);
  Session session(world, options);
  const RequestParser parser = parser_for(session, fields, true);
  ParsedLine parsed;
  if (world.rank() == 0) {
    parsed = parser.parse({.line = {.text = prompt}});
    if (!parsed.label.error.empty()) throw Error(parsed.label.error);
    if (!parsed.label.warning.empty()) log::warn("{}", parsed.label.warning);
  }
  session.run([&](Engine& engine) {
    if (world.rank() != 0) return;
    const bool streams = sequences == 1;
    const double start = now_seconds();
    const std::string echoed = fields.echo ? prompt : "";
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
