// The flags and printed lines of Mamba's generation benchmark. See docs/fastertransformer.md.

#include <random>

#include "cli/program.h"
#include "cli/run_flags.h"
#include "compat/python_list.h"
#include "core/error.h"
#include "core/log.h"
#include "engine/runtime/session.h"

using namespace lockstep;

namespace {

constexpr int kTimedRuns = 3;
constexpr int64_t kLongest = 1 << 24;

struct Flags {
  RunOptions options{.model = "state-spaces/mamba-130m"};
  std::optional<std::string> prompt;
  int64_t prompt_length = 100;
  int64_t output_length = 100;
  int64_t batch = 1;
  int64_t top_k = 1;
  int64_t seed = 0;
  double temperature = 1;
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;
};

std::vector<Request> make_requests(const Flags& flags, const Session& session) {
  if (flags.prompt && session.tokenizer() == nullptr) {
    fail("--prompt needs a tokenizer, and {} has none. Name one with --tokenizer", flags.options.model);
  }
  std::mt19937 random(flags.seed);
  const int64_t highest_id = std::clamp<int64_t>(session.info().vocab - 1, 1, 999);
  std::vector<Request> requests(flags.prompt ? 1 : flags.batch);
  for (size_t row = 0; row < requests.size(); ++row) {
    Tokens& prompt = requests[row].prompt;
    Decoding& decoding = requests[row].decoding;
    if (flags.prompt) {
      prompt = session.tokenizer()->encode(*flags.prompt, true);
    } else {
      for (int64_t i = 0; i < flags.prompt_length; ++i) prompt.push_back(1 + random() % highest_id);
    }
    decoding.max_tokens = flags.output_length;
    decoding.temperature = flags.top_k == 1 ? 0 : flags.temperature;
    decoding.top_k = std::max<int64_t>(flags.top_k, 0);
    decoding.top_p = flags.top_p == 0 ? 1 : flags.top_p;
    decoding.min_p = flags.min_p;
    decoding.seed = derive_seed(flags.seed, row);
    decoding.repetition_penalty = flags.repetition_penalty;
    decoding.ignore_eos = true;
  }
  return requests;
}

void benchmark(const Flags& flags, const Session& session, Engine& engine) {
  const std::vector<Request> requests = make_requests(flags, session);
  const std::vector<Result> results = engine.generate(requests);
  for (const Result& result : results) {
    if (!result.error.empty()) fail("{}", result.error);
  }
  Tokens tokens = requests[0].prompt;
  const Tokens& output = results[0].completions[0].tokens;
  tokens.insert(tokens.end(), output.begin(), output.end());
  if (flags.prompt) print(python_list_of(decode(*session.tokenizer(), tokens)) + "\n");

  const double start = now_seconds();
  for (int run = 0; run < kTimedRuns; ++run) engine.generate(requests);
  const double seconds = (now_seconds() - start) / kTimedRuns;
  print(fmt::format(
      "Prompt length: {}, generation length: {}\n{} prompt processing + decoding time: {:.0f}ms\n",
      requests[0].prompt.size(), output.size(), flags.options.model, seconds * 1000));
  log::info("{:.1f} generated tokens/s, prompt processing included",
            requests.size() * output.size() / seconds);
}

int run(World& world, const Flags& flags) {
  if (flags.options.replicas > 1) fail_usage("--dp is for lockstep generate; this benchmark runs one batch");
  if (flags.top_k == 1 && (flags.temperature != 1 || flags.top_p != 1 || flags.min_p != 0)) {
    log::warn(
        "--topk is 1, which is greedy, so --temperature, --topp and --minp have no effect. Add --topk 0");
  }
  RunOptions options = flags.options;
  options.load_tokenizer = flags.prompt.has_value();
  options.prefix_reuse = false;            // Or the timed runs would skip the prompts.
  options.speculation = Speculation::Off;  // Or they would guess the first run's outputs.
  if (options.max_batch == 0) options.max_batch = flags.prompt ? 1 : flags.batch;

  if (world.rank() == 0) print(fmt::format("Loading model {}\n", options.model));
  Session session(world, options);
  if (world.rank() == 0) print(fmt::format("Number of parameters: {}\n", session.info().parameters));
  session.run([&](Engine& engine) { benchmark(flags, session, engine); });
  return kExitDone;
}

}  // namespace

int main(int argc, char** argv) {
  Flags flags;
  const About about{
      "mamba_example", "Generates text and times it, with the flags of Mamba's generation benchmark.",
      "mamba_example --model-name state-spaces/mamba-130m --prompt \"The tide\" --topk 0 --topp 0.9"};
  return run_program(argc, argv, about, [&](Command& command) {
    command.text("--model-name", "MODEL", "A folder or hub name (default state-spaces/mamba-130m)",
                 flags.options.model);
    command.option("--prompt", "TEXT", "Continue this one text, rather than random ids",
                   [&](const std::string& text) { flags.prompt = text; });
    command.integer("--promptlen", "Random ids in each prompt (default 100)", flags.prompt_length, 1,
                    kLongest);
    command.integer("--genlen", "Tokens to generate (default 100)", flags.output_length, 1, kLongest);
    command.integer("--batch", "Random prompts (default 1)", flags.batch, 1, 16384);
    command.integer("--topk", "1 is greedy, and the default; 0 keeps all tokens", flags.top_k, -1, INT32_MAX);
    command.number("--temperature", "Default 1", flags.temperature, 0, 1e6);
    command.number("--topp", "Default 1", flags.top_p, 0, 1);
    command.number("--minp", "Default 0", flags.min_p, 0, 1);
    command.number("--repetition-penalty", "Default 1", flags.repetition_penalty, 0.001, 1000);
    command.integer("--seed", "Of the random prompts and the sampling (default 0)", flags.seed, 0, INT64_MAX);
    command.text("--tokenizer", "MODEL", "For a checkpoint that ships none", flags.options.tokenizer);
    add_run_flags(command, flags.options);
    command.action([&](World& world) { return run(world, flags); });
  });
}
