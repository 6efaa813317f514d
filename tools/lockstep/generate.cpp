#include "cli/run_flags.h"
#include "commands.h"
#include "core/error.h"
#include "job/dry_run.h"
#include "job_flags.h"
#include "vllm_flags.h"

namespace lockstep {
namespace {

struct Arguments {
  RunOptions run;
  JobOptions job;
  bool resume = false;
  bool retry_errors = false;
  bool overwrite = false;
  bool dry_run = false;
  bool starts_ranks = false;
};

void check_usage(const Arguments& args) {
  require_model_or_preset(args.run);
  if (args.job.prompt.has_value() != args.job.input.empty())
    fail_usage("give either --prompt or --input, or else --chat");
  if (args.resume && args.overwrite) fail_usage("give either --resume or --overwrite, not both");
  if (args.retry_errors && !args.resume) fail_usage("--retry-errors needs --resume");
  if (args.job.shard && args.job.prompt) fail_usage("--shard divides the requests of an --input");
  try {
    check_together(args.job.defaults.fields());
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
}

void start_ranks_if_several(const Arguments& args) {
  const int64_t ranks = std::max<int64_t>(args.run.tensor_ranks, 1) * args.run.stages * args.run.replicas;
  if (ranks == 1) return;
  for (const std::string& path : {args.job.input, args.job.output, args.job.summary}) {
    if (path.starts_with("/dev/fd/"))
      fail_usage("mpirun does not pass {} on to the ranks; name a file, or -", path);
  }
  relaunch_under_mpirun(ranks, args.job.input == "-" || args.job.input == "/dev/stdin");
}

int generate(World& world, Arguments& args) {
  check_usage(args);
  if (args.starts_ranks && !world.under_launcher()) start_ranks_if_several(args);
  if (args.dry_run)
    return dry_run(world, args.run, args.job, print) > 0 ? kExitSomeRequestsFailed : kExitDone;
  const Fields& fields = args.job.defaults.fields();
  const bool only_text = !fields.decoding.logprobs && !fields.decoding.prompt_logprobs;
  if (args.job.prompt && only_text && args.job.output.empty() && args.job.summary.empty() && !args.resume) {
    run_prompt(world, args.run, args.job, print);
    return kExitDone;
  }

  if (args.resume) args.job.if_exists = args.retry_errors ? IfExists::RetryErrors : IfExists::Resume;
  if (args.overwrite) args.job.if_exists = IfExists::Overwrite;
  const JobSummary summary = run_job(world, args.run, args.job);
  if (world.rank() != 0) return kExitDone;
  summary.log();
  return summary.tally.errors > 0 ? kExitSomeRequestsFailed : kExitDone;
}

}  // namespace

void add_generate(Command& root) {
  const auto args = std::make_shared<Arguments>();
  Command command = root.subcommand({"generate", "Continue a prompt, or each request of a file",
                                     "mpirun -q -n 2 lockstep generate --model models/gpt2 --input "
                                     "requests.jsonl --output results.jsonl --resume",
                                     "run-batch", "3 done, but some requests have an error record"});
  add_model_or_preset_flags(command, args->run);
  add_tokenizer_flag(command, args->run);
  command.option("--prompt", "TEXT", "One prompt; its continuation is printed as it comes",
                 [args](const std::string& text) { args->job.prompt = text; });
  command.option("--chat", "TEXT", "One message from the user; the answer is printed as it comes",
                 [args](const std::string& text) {
                   if (args->job.prompt) fail("cannot be given together with --prompt");
                   args->job.prompt = text;
                   args->job.prompt_is_message = true;
                 });
  command.text("--input,-i,--input-file", "FILE",
               "JSON Lines, or a .txt of one prompt a line; either may be .gz or .zst. - is standard input",
               args->job.input);
  command.text("--output,-o,--output-file", "FILE",
               "JSON Lines, in input order. - is standard output (the default, without mpirun)",
               args->job.output);
  command.flag("--resume", "Finish the output of a job that was cut short", args->resume);
  command.flag("--retry-errors",
               "With --resume: run the failed requests again. Their lines may have been corrected",
               args->retry_errors);
  command.option("--shard", "I/N",
                 "Run every Nth request, from number I (counted from 0); lockstep merge joins the parts",
                 [args](const std::string& text) { args->job.shard = Shard::parse(text); });
  command.integer("--look-ahead",
                  "Among this many requests, those that share a prefix run together (default: 32768 from a "
                  "file to a file, else 0)",
                  args->job.look_ahead, 0, 1 << 24);
  command.flag("--dry-run",
               "Report bad lines, token counts and the memory plan; load no weights and write no file",
               args->dry_run);
  command.flag("--overwrite", "Replace the output if it exists", args->overwrite);
  add_progress_flag(command, args->job.progress);
  command.text("--summary", "FILE", "Write the closing summary as JSON", args->job.summary);
  add_request_flags(command, args->job);
  add_run_flags(command, args->run);
  add_speculation_flag(command, args->run);
  add_vllm_flags(command, args->run, args->job, args->starts_ranks);
  command.action([args](World& world) { return generate(world, *args); });
}

}  // namespace lockstep
