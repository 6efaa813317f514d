#include "job/dry_run.h"

#include "core/error.h"
#include "job/front_end.h"
#include "job/request_reader.h"
#include "job/rough_tokenizer.h"

namespace lockstep {
namespace {

constexpr int64_t kUsualAnswerTokens = 256;
constexpr const char* kRoughTemplate =
    "{{ tools or '' }}{% for message in messages %}{{ message.role }}: {{ message.content }} {% endfor "
    "%}assistant:";

struct Survey {
  Tally tally;
  JobSize size;
  int64_t warnings = 0;
  std::string first_warning;
};

// `output_tokens` gives the length to count for each answer of a request.
Survey survey(JobInput& input, const RequestParser& parser,
              const std::function<int64_t(const Label&, const Request&)>& output_tokens,
              const std::function<void(const std::string&)>& on_error) {
  Survey found;
  JobSizer sizer;
  for (RequestReader reader(input, parser, {}); !reader.exhausted();) {
    const std::optional<ParsedLine> parsed = reader.take(1);
    if (!parsed) continue;
    const Label& label = parsed->label;
    Outcome outcome{.counts = {.prompt_tokens = label.prompt_tokens()}};
    if (!label.error.empty()) on_error(outcome.error = fmt::format("line {}: {}", label.line, label.error));
    if (!label.warning.empty() && found.warnings++ == 0)
      found.first_warning = fmt::format("line {}: {}", label.line, label.warning);
    found.tally.add(label.place, outcome);
    for (const Request& request : parsed->requests) sizer.add(request, output_tokens(label, request));
  }
  input.finish();
  found.size = sizer.size();
  return found;
}

void open_requests(const JobOptions& job, std::optional<JobInput>& input) {
  if (job.prompt) {
    input.emplace(request_for_prompt(job));
  } else {
    input.emplace(open_input(job.input), JobInput::Options{.shard = job.shard.value_or(Shard())});
  }
}

std::string report_of(const Survey& found, const MemoryPlan& plan) {
  std::string report = fmt::format("{} requests, {} bad\n", found.tally.results, found.tally.errors);
  for (const std::string& line : found.tally.error_lines()) report += fmt::format("  {}\n", printable(line));
  if (found.warnings > 0)
    report +=
        fmt::format("{} with a warning, the first at {}\n", found.warnings, printable(found.first_warning));
  return report + fmt::format(
                      "{} prompt tokens, of which about {} need computing; at most {} output tokens; the "
                      "longest sequence has at most {}\n"
                      "memory plan for rank 0: weights {}, cache {}, scratch {}; up to {} sequences of up "
                      "to {} tokens\n",
                      found.tally.counts.prompt_tokens, found.size.prefill_tokens, found.size.output_tokens,
                      found.size.longest_sequence, format_bytes(plan.needs.weight_bytes),
                      format_bytes(plan.cache_bytes()), format_bytes(plan.scratch_bytes()),
                      plan.scheduler.limits.runs, plan.max_length);
}

}  // namespace

int64_t dry_run(World& world, RunOptions run, const JobOptions& job,
                const std::function<void(std::string_view)>& print) {
  std::optional<JobInput> input;
  world.on_first_rank([&] {
    check_output_name(job.output);
    open_requests(job, input);
  });
  run.weight_files = WeightFiles::CheckedIfThere;
  Session session(world, run);
  FrontEnd front(session, job.defaults, chat_as_of_now(job), is_plain_text(job.input));
  Survey found;
  world.on_first_rank([&] {
    front.check_before(input.value());
    found = survey(
        input.value(), front.parser,
        [](const Label&, const Request& request) { return request.decoding.max_tokens; },
        [&](const std::string& error) { print(printable(error) + "\n"); });
    print(report_of(found, session.memory_plan()));
  });
  return found.tally.errors;
}

JobSize size_job(World& world, const RunOptions& run, const ModelSource& source, const JobOptions& job,
                 int64_t answer_tokens, const std::function<void(std::string_view)>& print) {
  const std::filesystem::path folder = find_tokenizer(world, run, source);
  Survey found;
  world.on_first_rank([&] {
    const ModelInfo& model = source.info();
    ChatOptions chat_options = chat_as_of_now(job);
    std::unique_ptr<Tokenizer> tokenizer = open_tokenizer(folder, run, source);
    if (!tokenizer) {
      print(
          "There is no tokenizer, so the tokens of texts are guessed from their words; --tokenizer names "
          "one.\n");
      tokenizer = make_rough_tokenizer(model.vocab);
      chat_options.template_source = kRoughTemplate;
    }
    const RequestLimits limits{
        .vocab = model.vocab, .max_length = longest_sequence(model, run), .has_tokenizer = true};
    ChatModel chat({tokenizer.get(), folder, source.folder()}, chat_options, job.defaults);
    const RequestParser parser(job.defaults.fields(), is_plain_text(job.input),
                               {tokenizer.get(), limits, model.start_token, nullptr, &chat});
    const auto expected_tokens = [&](const Label& label, const Request& request) {
      const int64_t most = request.decoding.max_tokens;
      return std::min(most, answer_tokens > 0 ? answer_tokens : label.open_ended ? kUsualAnswerTokens : most);
    };
    std::optional<JobInput> input;
    open_requests(job, input);
    found = survey(input.value(), parser, expected_tokens, [](const std::string&) {});
    for (const std::string& line : found.tally.error_lines())
      print(fmt::format("Left out: {}\n", printable(line)));
    if (found.size.sequences == 0) fail("{} has no request that would run", job.input);
    print(fmt::format(
        "{} requests: {} prompt tokens to compute, and {} to generate if each answer {}.\n",
        found.tally.results - found.tally.errors, found.size.prefill_tokens, found.size.output_tokens,
        answer_tokens > 0
            ? fmt::format("has {} tokens or its max_tokens", answer_tokens)
            : fmt::format(
                  "reaches its max_tokens, or {} in a chat without one (--answer-tokens sets another length)",
                  kUsualAnswerTokens)));
  });
  return found.size;
}

}  // namespace lockstep
