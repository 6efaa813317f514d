#include "vllm_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/parse.h"

namespace lockstep {
namespace {

// As vLLM reads it: 8k is 8,000 and 8K is 8,192. 0 stands for the model's own.
int64_t parse_length(const std::string& text) {
  if (text == "auto" || text == "-1") return 0;
  const size_t suffix = text.empty() ? std::string::npos : std::string_view("kKmM").find(text.back());
  const bool has_suffix = suffix != std::string::npos;
  constexpr double kFactors[] = {1e3, 1 << 10, 1e6, 1 << 20};
  const double length = parse_number<double>(text.substr(0, text.size() - (has_suffix ? 1 : 0))).value_or(0) *
                        (has_suffix ? kFactors[suffix] : 1);
  if (!(length >= 1 && length <= 1e9))
    fail("expected a count of tokens such as 4096 or 32K, found \"{}\"", excerpt(text));
  return std::llround(length);
}

void require_one_of(const std::vector<std::string>& known, const std::string& name) {
  if (std::ranges::count(known, name) == 0)
    fail("expected one of {}, found \"{}\"", fmt::join(known, ", "), excerpt(name));
}

void add_layout_flag(Command& command, const char* name, const char* ours, int64_t& ranks,
                     bool& starts_ranks) {
  command.option(name, "N", fmt::format("As {}, and starts the ranks if no launcher has", ours),
                 [&](const std::string& text) {
                   ranks = parse_number<int64_t>(text).value_or(0);
                   if (ranks < 1 || ranks > 4096)
                     fail("expected a whole number from 1 to 4096, found \"{}\"", excerpt(text));
                   starts_ranks = true;
                 });
}

}  // namespace

void add_vllm_flags(Command& command, RunOptions& run, JobOptions& job, bool& starts_ranks) {
  command.heading("As in vLLM");
  add_layout_flag(command, "--tensor-parallel-size", "--tp", run.tensor_ranks, starts_ranks);
  add_layout_flag(command, "--pipeline-parallel-size", "--pp", run.stages, starts_ranks);
  add_layout_flag(command, "--data-parallel-size", "--dp", run.replicas, starts_ranks);
  command.option("--max-model-len", "N", "Limits prompt plus output (default: the model's length)",
                 [&](const std::string& text) {
                   run.max_length = parse_length(text);
                   run.user_set_max_length = run.max_length > 0;
                 });
  command.number("--gpu-memory-utilization",
                 "The share of the free memory to use; it can only lower the default, about 0.9",
                 run.memory_share, 0.001, 1);
  command.text("--served-model-name", "NAME", "What results call the model, where their request does not",
               job.served_name);
  command.option("--generation-config", "auto|vllm",
                 "vllm keeps chats from taking the model's defaults (default: auto)",
                 [&](const std::string& name) {
                   require_one_of({"auto", "vllm"}, name);
                   job.chat.use_generation_config = name == "auto";
                 });
  command.option(
      "--default-chat-template-kwargs", "VALUE", "As --chat-template-kwargs",
      [&](const std::string& text) { job.defaults.add(field_named("chat_template_kwargs"), text); });
  command.option("--tool-call-parser", "NAME", "Not needed: these forms are always recognised",
                 std::bind_front(require_one_of,
                                 std::vector<std::string>{"hermes", "llama3_json", "llama4_json", "openai"}));
  command.option(
      "--reasoning-parser", "NAME", "Likewise",
      std::bind_front(require_one_of, std::vector<std::string>{"deepseek_r1", "qwen3", "openai_gptoss"}));
  for (const auto& [name, value] : {std::pair{"--response-role", "assistant"},
                                    {"--tokenizer-mode", "auto"},
                                    {"--load-format", "auto"},
                                    {"--chat-template-content-format", "auto"}})
    command.option(name, value, "Accepted with this value",
                   std::bind_front(require_one_of, std::vector<std::string>{value}));
  for (const char* name : {"--max-logprobs", "--swap-space", "--distributed-executor-backend"})
    command.option(name, "VALUE", "Accepted, and changes nothing", [](const std::string&) {});
  for (const char* name :
       {"--enable-auto-tool-choice", "--enable-prefix-caching", "--enable-chunked-prefill", "--enforce-eager",
        "--trust-remote-code", "--disable-log-stats", "--disable-log-requests"}) {
    command.flag(name, "Accepted, and changes nothing", [] {});
  }
}

}  // namespace lockstep
