#include <nlohmann/json.hpp>

#include "cli/run_flags.h"
#include "commands.h"
#include "core/error.h"
#include "core/log.h"
#include "job/job.h"
#include "vllm_flags.h"

namespace lockstep {
namespace {

struct Arguments {
  RunOptions run;
  JobOptions job;
  bool resume = false;
  bool overwrite = false;
  bool starts_ranks = false;
};

ProgressStyle progress_named(const std::string& name) {
  if (name == "bar") return ProgressStyle::Bar;
  if (name == "lines") return ProgressStyle::Lines;
  if (name == "none") return ProgressStyle::None;
  fail("expected bar, lines or none, found \"{}\"", excerpt(name));
}

void add_field_flags(Command& command, FieldDefaults& defaults, bool only_chat) {
  for (const Field& field : request_fields()) {
    if (field.only_chat != only_chat) continue;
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

void set_default_schema(const std::string& path, FieldDefaults& defaults) {
  constexpr int64_t kLargestFile = 16 << 20;
  const OrderedJson schema = parse_ordered_json(read_text_file(path, kLargestFile), path);
  // OpenAI's wrapper would pass for a schema that allows anything.
  const bool is_wrapped =
      schema.contains("schema") && !schema.contains("type") && !schema.contains("properties");
  defaults.add(field_named("structured_outputs"),
               json_line({{"json", is_wrapped ? schema["schema"] : schema}}));
}

void add_request_flags(Command& command, JobOptions& job) {
  command.heading("Defaults for requests");
  add_field_flags(command, job.defaults, false);
  command.option("--json-schema", "FILE", "Answers must be JSON that is valid under this schema",
                 [&](const std::string& path) { set_default_schema(path, job.defaults); });
  command.heading("For chat requests");
  command.option("--chat-template", "FILE", "A Jinja template, in place of the model's",
                 [&](const std::string& path) { job.chat.template_source = read_chat_template_file(path); });
  add_field_flags(command, job.defaults, true);
}

void check_usage(const Arguments& args) {
  require_model_or_preset(args.run);
  if (args.job.prompt.has_value() != args.job.input.empty())
    fail_usage("give either --prompt or --input, or else --chat");
  if (args.resume && args.overwrite) fail_usage("give either --resume or --overwrite, not both");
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
  const Fields& fields = args.job.defaults.fields();
  const bool only_text = !fields.decoding.logprobs && !fields.decoding.prompt_logprobs;
  if (args.job.prompt && only_text && args.job.output.empty() && args.job.summary.empty() && !args.resume) {
    run_prompt(world, args.run, args.job, print);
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
       "mpirun -n 2 lockstep generate --model models/gpt2 --input requests.jsonl --output results.jsonl",
       "run-batch"});
  add_model_or_preset_flags(command, args->run);
  command.text("--tokenizer", "M", "For a checkpoint that ships none", args->run.tokenizer);
  command.option("--prompt", "TEXT", "One prompt; its continuation is printed as it comes",
                 [args](const std::string& text) { args->job.prompt = text; });
  command.option("--chat", "TEXT", "One message from the user; the answer is printed as it comes",
                 [args](const std::string& text) {
                   if (args->job.prompt) fail("cannot be given together with --prompt");
                   args->job.prompt = text;
                   args->job.prompt_is_message = true;
                 });
  command.text("--input,-i,--input-file", "FILE",
               "JSON Lines; a .txt of one prompt a line; or - for standard input", args->job.input);
  command.text("--output,-o,--output-file", "FILE",
               "JSON Lines, in input order; - or, without mpirun, nothing for standard output",
               args->job.output);
  command.flag("--resume", "Finish the output of a job that was cut short", args->resume);
  command.flag("--overwrite", "Replace the output if it exists", args->overwrite);
  command.option("--progress", "bar|lines|none", "Default: a bar on a terminal, else lines",
                 [args](const std::string& name) { args->job.progress = progress_named(name); });
  command.text("--summary", "FILE", "Write the closing summary as JSON", args->job.summary);
  add_request_flags(command, args->job);
  add_run_flags(command, args->run);
  add_vllm_flags(command, args->run, args->job, args->starts_ranks);
  command.action([args](World& world) { return generate(world, *args); });
}

}  // namespace lockstep
