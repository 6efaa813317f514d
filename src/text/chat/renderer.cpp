#include "text/chat/renderer.h"

#include <algorithm>
#include <csignal>
#include <ctime>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/python.h"
#include "text/chat/render_program.h"
#include "text/markup.h"

namespace lockstep {
namespace {

constexpr int kProcessorSeconds = 2;
constexpr int kOutOfTime = 128 + SIGPROF;  // The helper's status when its timer has run out.

std::vector<std::string> find_control_tokens(const ChatTemplates& templates, const NamedTokens& tokens) {
  std::vector<std::string> controls;
  controls.reserve(tokens.special.size());
  for (const auto& entry : tokens.special) controls.push_back(entry.first);
  for (const std::string& token : tokens.other_added) {
    if (token == kThinkOpen || token == kThinkClose || token == kCallOpen || token == kCallClose) continue;
    const bool bracketed = token.starts_with('<') || token.starts_with('[');
    const bool written = bracketed && std::ranges::any_of(templates, [&](const auto& entry) {
                           return entry.second.find(token) != std::string::npos;
                         });
    if (written || token.starts_with("<|") || token.starts_with("<｜")) controls.push_back(token);
  }
  std::erase(controls, "");
  return controls;
}

[[noreturn]] void refuse_ended(int status) {
  if (status == kOutOfTime)
    fail("the chat template was stopped at the limit of {} s of processor time", kProcessorSeconds);
  fail("the process that runs the chat template ended with status {}", status);
}

Json checked(const std::string& line) {
  Json answer = parse_json(line, "the chat template's text");
  if (answer.contains("error")) throw Error(printable(answer["error"].get<std::string>()));
  return answer;
}

std::string setup_line(const ChatTemplates& templates, const NamedTokens& tokens,
                       const std::vector<std::string>& control_tokens, TemplateTime time) {
  return json_text(Json{{"templates", templates},
                        {"special_tokens", tokens.by_role},
                        {"control_tokens", control_tokens},
                        {"local_time", time.unix_time + time.utc_offset},
                        {"seconds", kProcessorSeconds}});
}

// Starts the helper in the first Python that can run it, and says which that is.
std::string launch(const std::string& setup, std::optional<HelperProcess>& helper) {
  for (const std::vector<std::string>& command : python_commands(kRenderProgram, "jinja2")) {
    HelperProcess& process = helper.emplace(command);
    if (const std::optional<std::string> answer = process.ask(setup)) return checked(*answer).at("using");
    if (process.status() != kNoSuchProgram) refuse_ended(process.status());
  }
  fail(
      "chat needs a Python that has Jinja2, with the fixes to its sandbox of version 3.1.6. Install it with "
      "`apt install python3-jinja2` or `pip install -U jinja2`, or name such a Python in LOCKSTEP_PYTHON");
}

}  // namespace

TemplateTime TemplateTime::local(int64_t unix_time) {
  const std::time_t time = unix_time;
  std::tm parts{};
  localtime_r(&time, &parts);
  return {unix_time, parts.tm_gmtoff};
}

ChatRenderer::ChatRenderer(const ChatTemplates& templates, const Tokenizer& tokenizer, TemplateTime time)
    : control_tokens_(find_control_tokens(templates, tokenizer.named_tokens())),
      setup_(setup_line(templates, tokenizer.named_tokens(), control_tokens_, time)) {}

std::string describe_jinja() {
  std::optional<HelperProcess> helper;
  return launch(setup_line({}, {}, {}, {}), helper);
}

void ChatRenderer::ensure_running() {
  if (!failure_.empty()) throw Error(failure_);
  try {
    if (!helper_) launch(setup_, helper_);
    has_run_ = true;
  } catch (const Error& error) {
    helper_.reset();
    // That is no fault of any request's, so it ends the job, which can be resumed.
    if (has_run_) throw std::runtime_error(fmt::format("cannot start Jinja2 again: {}", error.what()));
    failure_ = error.what();
    throw;
  }
}

void ChatRenderer::start() {
  const std::lock_guard lock(mutex_);
  ensure_running();
}

std::vector<std::string> ChatRenderer::render(const OrderedJson& question) {
  const std::string line = json_text(question);
  const std::lock_guard lock(mutex_);
  // Something else may have killed the helper, which is no fault of this request's.
  for (bool retried = false;; retried = true) {
    ensure_running();
    if (const std::optional<std::string> answer = helper_.value().ask(line))
      return checked(*answer).at("pieces");
    const int status = helper_.value().status();
    helper_.reset();
    if (retried || status == kOutOfTime) refuse_ended(status);
  }
}

}  // namespace lockstep
