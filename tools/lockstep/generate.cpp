#include "cli/run_flags.h"
#include "commands.h"
#include "core/error.h"
#include "core/log.h"
#include "job/job.h"

namespace lockstep {
namespace {

struct Arguments {
  RunOptions run;
  JobOptions job;
  bool resume = false;
  bool overwrite = false;
};

ProgressStyle progress_named(const std::string& name) {
  if (name == "bar") return ProgressStyle::Bar;
  if (name == "lines") return ProgressStyle::Lines;
  if (name == "none") return ProgressStyle::None;
  fail("expected bar, lines or none, found \"{}\"", excerpt(name));
}

void add_request_flags(Command& command, FieldDefaults& defaults) {
  command.heading("Defaults for requests");
  for (const Field& field : request_fields()) {
    const auto set = [&defaults, &field](const std::string& text) { defaults.add(field, text); };
    if (field.form == FlagForm::Switch) {
      command.flag(flag_name(field.name), field.help, [set] { set("true"); });
    } else if (field.form == FlagForm::Texts) {
      command.option(flag_name(field.name), "TEXT", field.help, set, Command::Count::Many);
    } else {
      command.option(flag_name(field.name), field.form == FlagForm::Ids ? "IDS" : "VALUE", field.help, set);
    }
  }
}

void check_usage(const Arguments& args) {
  require_model_or_preset(args.run);
  if (args.job.prompt.has_value() != args.job.input.empty()) fail_usage("give either --prompt or --input");
  if (args.resume && args.overwrite) fail_usage("give either --resume or --overwrite, not both");
  try {
    check_together(args.job.defaults.fields());
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
}

int generate(World& world, Arguments& args) {
  check_usage(args);
  const Fields& fields = args.job.defaults.fields();
  const bool only_text = !fields.decoding.logprobs && !fields.decoding.prompt_logprobs;
  if (args.job.prompt && only_text && args.job.output.empty() && args.job.summary.empty() && !args.resume) {
    run_prompt(world, args.run, *args.job.prompt, fields, print);
    return kExitDone;
  }

  if (args.resume) args.job.if_exists = IfExists::Resume;
  if (args.overwrite) args.job.if_exists = IfExists::Overwrite;
  const JobSummary summary = run_job(world, args.run, args.job);
  if (world.rank() != 0) return kExitDone;
  log::info("{}", summary.text());
  return summary.errors() > 0 ? kExitSomeRequestsFailed : kExitDone;
}

}  // namespace

void add_generate(Command& root) {
  const auto args = std::make_shared<Arguments>();
  Command command = root.subcommand(
      {"generate", "Continue a prompt, or each request of a file",
       "mpirun -n 2 lockstep generate --model models/gpt2 --input requests.jsonl --output results.jsonl"});
  add_model_or_preset_flags(command, args->run);
  command.text("--tokenizer", "M", "For a checkpoint that ships none", args->run.tokenizer);
  command.option("--prompt", "TEXT", "One prompt; its continuation is printed as it comes",
                 [args](const std::string& text) { args->job.prompt = text; });
  command.text("--input", "FILE", "JSON Lines; a .txt of one prompt a line; or - for standard input",
               args->job.input);
  command.text("--output", "FILE",
               "JSON Lines, in input order; - or, without mpirun, nothing for standard output",
               args->job.output);
  command.flag("--resume", "Finish the output of a job that was cut short", args->resume);
  command.flag("--overwrite", "Replace the output if it exists", args->overwrite);
  command.option("--progress", "bar|lines|none", "Default: a bar on a terminal, else lines",
                 [args](const std::string& name) { args->job.progress = progress_named(name); });
  command.text("--summary", "FILE", "Write the closing summary as JSON", args->job.summary);
  add_request_flags(command, args->job.defaults);
  add_run_flags(command, args->run);
  command.action([args](World& world) { return generate(world, *args); });
}

}  // namespace lockstep
