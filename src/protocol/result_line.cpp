#include "protocol/result_line.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "protocol/choice_text.h"
#include "protocol/logprobs_json.h"

namespace lockstep {
namespace {

const char* name_of(FinishReason reason) { return reason == FinishReason::Stop ? "stop" : "length"; }

// Mistral's template takes back only ids of nine letters and digits.
std::string call_id(uint64_t position, uint64_t choice, uint64_t call) {
  constexpr std::string_view kDigits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  const uint64_t place[] = {position, choice, call};
  std::string id;
  for (uint64_t hash = XXH3_64bits(place, sizeof(place)); id.size() < 9; hash /= kDigits.size())
    id += kDigits[hash % kDigits.size()];
  return id;
}

class Formatter {
 public:
  Formatter(const Label& label, const std::vector<Result>& results, const ResultFormat& format)
      : label_(label),
        results_(results),
        stamp_(format.stamp),
        tokenizer_(format.tokenizer),
        logprobs_(label, tokenizer_) {}

  ResultLine line() const {
    const auto failed = std::ranges::find_if(results_, [](const Result& r) { return !r.error.empty(); });
    OrderedJson record = object_with_room();
    record["custom_id"] = nullptr;
    record["line"] = label_.line;
    if (!label_.metadata.empty()) record["metadata"] = nullptr;
    if (!label_.error.empty() || failed != results_.end()) {
      add_error(label_.error.empty() ? failed->error : label_.error, record);
    } else {
      add_success(record);
    }
    // The first nulls give way to raw text, since nlohmann::json would round a long number.
    std::string text = json_line(record) + '\n';
    const size_t id_at = text.find("null");
    if (!label_.metadata.empty()) text.replace(text.find("null", id_at + 1), 4, label_.metadata);
    text.replace(id_at, 4, label_.custom_id);
    return {label_.place, std::move(text), outcome_of(record)};
  }

 private:
  void add_response(int status, OrderedJson body, OrderedJson& record) const {
    record["id"] = fmt::format("batch_req_{}", label_.position);
    OrderedJson& response = record["response"] = object_with_room();
    response["status_code"] = status;
    response["request_id"] = fmt::format("req_{}", label_.position);
    response["body"] = std::move(body);
  }

  void add_error(const std::string& reason, OrderedJson& record) const {
    if (label_.enveloped) {
      const bool refused = !label_.error.empty();
      add_response(refused ? 400 : 500, nullptr, record);
      record["error"]["code"] = refused ? "invalid_request" : "server_error";
    }
    record["error"]["message"] = fmt::format("line {}: {}", label_.line, reason);
  }

  void add_success(OrderedJson& record) const {
    if (!label_.enveloped) return add_body(record);
    OrderedJson body = object_with_room(10);
    body["id"] = fmt::format("{}cmpl-{}", label_.reply ? "chat" : "", label_.position);
    body["object"] = label_.reply ? "chat.completion" : "text_completion";
    body["created"] = stamp_.created;
    body["model"] = label_.model.empty() ? stamp_.model : label_.model;
    add_body(body);
    add_response(200, std::move(body), record);
    record["error"] = nullptr;
  }

  // OpenAI's type has no null.
  OrderedJson text_or_null(const std::string& text) const {
    return tokenizer_ || label_.enveloped ? OrderedJson(text) : OrderedJson();
  }

  OrderedJson choice_of(size_t index, const PromptLabel& prompt, const Result& result,
                        const Completion& completion) const {
    const PromptLabel* echoed = label_.echo ? &prompt : nullptr;
    const std::string text = tokenizer_ ? choice_text(*tokenizer_, echoed, completion) : "";
    OrderedJson choice = object_with_room();
    choice["index"] = index;
    choice["text"] = text_or_null(text);
    if (label_.shows_prompt_ids) choice["prompt_token_ids"] = prompt.tokens;
    choice["token_ids"] = completion.tokens;
    choice["finish_reason"] = name_of(completion.finish_reason);
    if (label_.logprobs) choice["cumulative_logprob"] = cumulative_logprob(completion.scores);
    choice["logprobs"] = logprobs_.of_completion(echoed, result, completion, text);
    if (results_.size() > 1 && &completion == result.completions.data())
      logprobs_.add_prompt_logprobs(result, choice);
    return choice;
  }

  OrderedJson chat_choice_of(size_t index, const ReplyForm& form, const Completion& completion) const {
    const Reply reply = read_reply(completion, form, *tokenizer_, label_.skips_special);
    OrderedJson choice = object_with_room();
    choice["index"] = index;
    OrderedJson& message = choice["message"] = object_with_room();
    message["role"] = "assistant";
    message["content"] = reply.content ? OrderedJson(*reply.content) : OrderedJson();
    if (reply.reasoning) message["reasoning_content"] = *reply.reasoning;
    for (size_t i = 0; i < reply.calls.size(); ++i) {
      message["tool_calls"].push_back(
          {{"id", call_id(label_.position, index, i)},
           {"type", "function"},
           {"function", {{"name", reply.calls[i].name}, {"arguments", reply.calls[i].arguments}}}});
    }
    choice["token_ids"] = completion.tokens;
    // OpenAI and vLLM both say "stop" where the request named the function.
    const bool chose_tools = !reply.calls.empty() && form.tool_use != ToolUse::Named;
    choice["finish_reason"] = chose_tools && completion.finish_reason == FinishReason::Stop
                                  ? "tool_calls"
                                  : name_of(completion.finish_reason);
    if (label_.logprobs) choice["cumulative_logprob"] = cumulative_logprob(completion.scores);
    choice["logprobs"] = logprobs_.of_chat(completion);
    return choice;
  }

  OrderedJson scored_choice_of(size_t index) const {
    Completion scored = label_.continuations[index];
    scored.scores = results_[index].prompt_scores;
    OrderedJson choice = object_with_room();
    choice["index"] = index;
    choice["text"] = text_or_null(scored.text);
    choice["token_ids"] = scored.tokens;
    choice["cumulative_logprob"] = cumulative_logprob(scored.scores);
    // Perplexity's windows ask for no alternatives, which spares tensor ranks gathering whole rows.
    if (!scored.scores[0].alternatives.empty())
      choice["is_greedy"] =
          std::ranges::equal(scored.tokens, scored.scores, {}, {},
                             [](const ScoredToken& score) { return score.alternatives[0].token; });
    if (label_.enveloped) choice["finish_reason"] = "stop";  // OpenAI's type needs one.
    if (label_.logprobs) choice["logprobs"] = logprobs_.of_completion(nullptr, {}, scored, scored.text);
    return choice;
  }

  OrderedJson choices() const {
    OrderedJson choices = OrderedJson::array();
    for (size_t i = 0; i < label_.continuations.size(); ++i) choices.push_back(scored_choice_of(i));
    for (size_t prompt = 0; label_.continuations.empty() && prompt < results_.size(); ++prompt) {
      for (const Completion& completion : results_[prompt].completions)
        choices.push_back(
            label_.reply ? chat_choice_of(choices.size(), *label_.reply, completion)
                         : choice_of(choices.size(), label_.prompts[prompt], results_[prompt], completion));
    }
    return choices;
  }

  OrderedJson usage() const {
    const int64_t read = label_.prompt_tokens();
    int64_t generated = 0;
    for (const Result& result : results_) {
      for (const Completion& completion : result.completions) generated += std::ssize(completion.tokens);
    }
    OrderedJson usage = {{"prompt_tokens", read}, {"completion_tokens", generated}};
    if (label_.enveloped) usage["total_tokens"] = read + generated;
    return usage;
  }

  void add_body(OrderedJson& body) const {
    body["choices"] = choices();
    if (results_.size() == 1) logprobs_.add_prompt_logprobs(results_[0], body);
    if (label_.shows_prompt_ids && (label_.reply || !label_.continuations.empty()))
      body["prompt_token_ids"] = label_.prompts[0].tokens;
    body["usage"] = usage();
    if (!label_.warning.empty()) body["warning"] = label_.warning;
  }

  const Label& label_;
  const std::vector<Result>& results_;
  const JobStamp& stamp_;
  const Tokenizer* tokenizer_;
  LogprobsJson logprobs_;
};

}  // namespace

ResultLine format_result(const Label& label, const std::vector<Result>& results, const ResultFormat& format) {
  return Formatter(label, results, format).line();
}

}  // namespace lockstep
