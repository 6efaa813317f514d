#include "protocol/result_line.h"

#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <nlohmann/json.hpp>

#include "core/parse.h"
#include "protocol/choice_text.h"

namespace lockstep {
namespace {

// One token of a prompt or a completion, with its score.
struct Position {
  int32_t token = 0;
  const ScoredToken* score = nullptr;  // Null for a prompt's first token.
};
using Positions = std::vector<Position>;

// `tokens` may be empty where only the scores are wanted.
Positions prompt_positions(const Tokens& tokens, const Result& result) {
  Positions positions = {{}};
  for (const ScoredToken& score : result.prompt_scores) positions.push_back({.score = &score});
  for (size_t i = 0; i < tokens.size(); ++i) positions[i].token = tokens[i];
  return positions;
}

std::span<const Candidate> best(const ScoredToken& score, size_t count) {
  return std::span(score.alternatives).first(std::min(count, score.alternatives.size()));
}

// nlohmann::json prints doubles, so it gets the one that the float's shortest digits spell: -1.9, and not
// -1.899999976158142. (About one in 500 still prints with 17 digits, which parse the same.) JSON has no
// infinity.
double printable_logprob(float logprob) {
  return parse_number<double>(fmt::format("{}", std::max(logprob, -FLT_MAX))).value();
}

// An ordered object copies its values when it grows, and a result's can be large.
OrderedJson object_with_room(size_t keys = 8) {
  OrderedJson object = OrderedJson::object();
  object.get_ref<OrderedJson::object_t&>().reserve(keys);
  return object;
}

// A list with an entry for each position, which is null for one without a score.
template <class Entry>
OrderedJson per_score(const Positions& positions, const Entry& entry) {
  OrderedJson list = OrderedJson::array();
  for (const Position& at : positions) list.push_back(at.score ? OrderedJson(entry(at)) : OrderedJson());
  return list;
}

OrderedJson logprobs_of(const Positions& positions) {
  return per_score(positions, [](const Position& at) { return printable_logprob(at.score->logprob); });
}

OrderedJson top_ids_of(const Positions& positions, size_t count) {
  return per_score(positions, [&](const Position& at) {
    Tokens ids;
    for (const Candidate& candidate : best(*at.score, count)) ids.push_back(candidate.token);
    return ids;
  });
}

class Formatter {
 public:
  Formatter(const Label& label, const std::vector<Result>& results, const ResultFormat& format)
      : label_(label), results_(results), stamp_(format.stamp), tokenizer_(format.tokenizer) {}

  ResultLine line() const {
    const auto failed = std::ranges::find_if(results_, [](const Result& r) { return !r.error.empty(); });
    ResultLine line{.position = label_.position, .failed = !label_.error.empty() || failed != results_.end()};
    OrderedJson record = object_with_room();
    record["custom_id"] = nullptr;
    record["line"] = label_.line;
    if (line.failed) {
      add_error(label_.error.empty() ? failed->error : label_.error, record);
    } else {
      for (const PromptLabel& prompt : label_.prompts) line.prompt_tokens += prompt.length;
      for (const Result& result : results_) {
        for (const Completion& completion : result.completions)
          line.completion_tokens += std::ssize(completion.tokens);
      }
      add_success(line, record);
    }
    // custom_id replaces the record's first null as raw text, since nlohmann::json would round a long number.
    line.text = json_line(record) + '\n';
    line.text.replace(line.text.find("null"), 4, label_.custom_id);
    return line;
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

  void add_success(const ResultLine& counts, OrderedJson& record) const {
    if (!label_.enveloped) return add_body(counts, record);
    OrderedJson body = object_with_room(10);
    body["id"] = fmt::format("cmpl-{}", label_.position);
    body["object"] = "text_completion";
    body["created"] = stamp_.created;
    body["model"] = label_.model.empty() ? stamp_.model : label_.model;
    add_body(counts, body);
    add_response(200, std::move(body), record);
    record["error"] = nullptr;
  }

  // A token that has no text of its own is named by its bytes, as OpenAI does, or else by its id.
  std::string token_name(int32_t token) const {
    const std::string_view bytes = tokenizer_ ? tokenizer_->bytes_of(token) : "";
    if (bytes.empty()) return fmt::format("token_id:{}", token);
    std::string name;
    Utf8Stream().append(bytes, name);
    if (name == bytes) return name;
    name = "bytes:";
    for (const char byte : bytes) name += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
    return name;
  }

  // Where two tokens have one name, `chosen` keeps it, or else the likelier. The other goes by its id.
  OrderedJson top_logprobs(std::span<const Candidate> candidates, std::optional<int32_t> chosen) const {
    const std::string chosen_name = chosen ? token_name(*chosen) : "";
    OrderedJson top = object_with_room(candidates.size());
    for (const Candidate& candidate : candidates) {
      std::string key = token_name(candidate.token);
      if (candidate.token != chosen && (key == chosen_name || top.contains(key)))
        key = fmt::format("token_id:{}", candidate.token);
      top[key] = printable_logprob(candidate.logprob);
    }
    return top;
  }

  OrderedJson choice_logprobs(const PromptLabel* echoed, const Result& result, const Completion& completion,
                              std::string_view text) const {
    const size_t count = *label_.logprobs;
    Positions positions = echoed != nullptr ? prompt_positions(echoed->tokens, result) : Positions();
    for (size_t i = 0; i < completion.tokens.size(); ++i)
      positions.push_back({completion.tokens[i], &completion.scores[i]});

    OrderedJson logprobs = object_with_room();
    OrderedJson& names = logprobs["tokens"] = OrderedJson::array();
    for (const Position& at : positions) names.push_back(token_name(at.token));
    logprobs["text_offset"] = tokenizer_ ? text_offsets(*tokenizer_, echoed, completion, text)
                                         : std::vector<int64_t>(positions.size());
    logprobs["token_logprobs"] = logprobs_of(positions);
    logprobs["top_logprobs"] = per_score(positions, [&](const Position& at) {
      const std::span likeliest = best(*at.score, count);
      std::vector<Candidate> candidates(likeliest.begin(), likeliest.end());
      if (std::ranges::find(likeliest, at.token, &Candidate::token) == likeliest.end())
        candidates.push_back({.token = at.token, .logprob = at.score->logprob});
      return top_logprobs(candidates, at.token);
    });
    if (count > 0) logprobs["top_token_ids"] = top_ids_of(positions, count);
    return logprobs;
  }

  void add_prompt_logprobs(const Result& result, OrderedJson& object) const {
    if (!label_.prompt_logprobs) return;
    const size_t count = *label_.prompt_logprobs;
    const Positions positions = prompt_positions({}, result);
    object["prompt_logprobs"] = logprobs_of(positions);
    if (count == 0) return;
    object["prompt_top_logprobs"] = per_score(
        positions, [&](const Position& at) { return top_logprobs(best(*at.score, count), std::nullopt); });
    object["prompt_top_token_ids"] = top_ids_of(positions, count);
  }

  OrderedJson choice_of(size_t index, const PromptLabel& prompt, const Result& result,
                        const Completion& completion) const {
    const PromptLabel* echoed = label_.echo ? &prompt : nullptr;
    const std::string text = tokenizer_ ? choice_text(*tokenizer_, echoed, completion) : "";
    OrderedJson choice = object_with_room();
    choice["index"] = index;
    // OpenAI's type has no null.
    choice["text"] = tokenizer_ || label_.enveloped ? OrderedJson(text) : OrderedJson();
    choice["token_ids"] = completion.tokens;
    choice["finish_reason"] = completion.finish_reason == FinishReason::Stop ? "stop" : "length";
    choice["logprobs"] = label_.logprobs ? choice_logprobs(echoed, result, completion, text) : OrderedJson();
    if (results_.size() > 1 && &completion == result.completions.data()) add_prompt_logprobs(result, choice);
    return choice;
  }

  void add_body(const ResultLine& counts, OrderedJson& body) const {
    OrderedJson& choices = body["choices"] = OrderedJson::array();
    for (size_t prompt = 0; prompt < results_.size(); ++prompt) {
      for (const Completion& completion : results_[prompt].completions)
        choices.push_back(choice_of(choices.size(), label_.prompts[prompt], results_[prompt], completion));
    }
    if (results_.size() == 1) add_prompt_logprobs(results_[0], body);
    body["usage"] = {{"prompt_tokens", counts.prompt_tokens},
                     {"completion_tokens", counts.completion_tokens}};
    if (label_.enveloped) body["usage"]["total_tokens"] = counts.prompt_tokens + counts.completion_tokens;
    if (!label_.warning.empty()) body["warning"] = label_.warning;
  }

  const Label& label_;
  const std::vector<Result>& results_;
  const JobStamp& stamp_;
  const Tokenizer* tokenizer_;
};

}  // namespace

ResultLine format_result(const Label& label, const std::vector<Result>& results, const ResultFormat& format) {
  return Formatter(label, results, format).line();
}

}  // namespace lockstep
