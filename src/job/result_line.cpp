#include "job/result_line.h"

#include <fmt/format.h>

#include <algorithm>
#include <cfloat>

#include "job/choice_text.h"

namespace lockstep {
namespace {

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

// JSON has no infinity.
float finite(float logprob) { return std::max(logprob, -FLT_MAX); }

class Formatter {
 public:
  Formatter(const Label& label, const std::vector<Result>& results, const ResultFormat& format)
      : label_(label), results_(results), stamp_(format.stamp), tokenizer_(format.tokenizer) {}

  ResultLine line() {
    const auto failed = std::ranges::find_if(results_, [](const Result& r) { return !r.error.empty(); });
    ResultLine line{.position = label_.position, .failed = !label_.error.empty() || failed != results_.end()};
    put(R"({{"custom_id": {}, "line": {}, )", label_.custom_id, label_.line);
    if (line.failed) {
      put_error(label_.error.empty() ? failed->error : label_.error);
    } else {
      for (const PromptLabel& prompt : label_.prompts) line.prompt_tokens += prompt.length;
      for (const Result& result : results_) {
        for (const Completion& completion : result.completions)
          line.completion_tokens += std::ssize(completion.tokens);
      }
      put_success(line);
    }
    line.text = std::move(out_ += "}\n");
    return line;
  }

 private:
  template <class... Args>
  void put(fmt::format_string<Args...> format, Args&&... args) {
    fmt::vformat_to(std::back_inserter(out_), format, fmt::make_format_args(args...));
  }

  template <class Items, class PutItem>
  void put_each(const char* brackets, const Items& items, PutItem put_item) {
    out_ += brackets[0];
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) out_ += ", ";
      put_item(items[i]);
    }
    out_ += brackets[1];
  }

  template <class PutScored>
  void put_per_score(const char* key, const Positions& positions, PutScored put_scored) {
    out_ += key;
    put_each("[]", positions, [&](const Position& at) { at.score ? put_scored(at) : put("null"); });
  }

  void open_response(int status) {
    put(R"("id": "batch_req_{0}", "response": {{"status_code": {1}, "request_id": "req_{0}", "body": )",
        label_.position, status);
  }

  void put_error(const std::string& reason) {
    const std::string message = quote_json(fmt::format("line {}: {}", label_.line, reason));
    if (!label_.enveloped) return put(R"("error": {{"message": {}}})", message);
    const bool refused = !label_.error.empty();
    open_response(refused ? 400 : 500);
    put(R"(null}}, "error": {{"code": "{}", "message": {}}})", refused ? "invalid_request" : "server_error",
        message);
  }

  void put_success(const ResultLine& counts) {
    if (!label_.enveloped) return put_body(counts);
    open_response(200);
    put(R"({{"id": "cmpl-{}", "object": "text_completion", "created": {}, "model": {}, )", label_.position,
        stamp_.created, quote_json(label_.model.empty() ? stamp_.model : label_.model));
    put_body(counts);
    out_ += R"(}}, "error": null)";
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

  // Keys of one map must differ. Where two tokens have one name, `chosen` keeps it, or else the likelier.
  void put_top_logprobs(std::span<const Candidate> candidates, std::optional<int32_t> chosen) {
    std::vector<std::string> used;
    if (chosen) used.push_back(token_name(*chosen));
    put_each("{}", candidates, [&](const Candidate& candidate) {
      std::string key = token_name(candidate.token);
      if (candidate.token != chosen && std::ranges::find(used, key) != used.end())
        key = fmt::format("token_id:{}", candidate.token);
      put("{}: {}", quote_json(key), finite(candidate.logprob));
      used.push_back(std::move(key));
    });
  }

  void put_logprobs(const char* key, const Positions& positions) {
    put_per_score(key, positions, [&](const Position& at) { put("{}", finite(at.score->logprob)); });
  }

  void put_top_ids(const char* key, const Positions& positions, size_t count) {
    put_per_score(key, positions, [&](const Position& at) {
      put_each("[]", best(*at.score, count), [&](const Candidate& candidate) { put("{}", candidate.token); });
    });
  }

  void put_choice_logprobs(const PromptLabel* echoed, const Result& result, const Completion& completion,
                           std::string_view text) {
    const size_t count = *label_.logprobs;
    Positions positions = echoed != nullptr ? prompt_positions(echoed->tokens, result) : Positions();
    for (size_t i = 0; i < completion.tokens.size(); ++i)
      positions.push_back({completion.tokens[i], &completion.scores[i]});

    out_ += R"({"tokens": )";
    put_each("[]", positions, [&](const Position& at) { out_ += quote_json(token_name(at.token)); });
    out_ += R"(, "text_offset": )";
    put_each("[]",
             tokenizer_ ? text_offsets(*tokenizer_, echoed, completion, text)
                        : std::vector<int64_t>(positions.size()),
             [&](int64_t offset) { put("{}", offset); });
    put_logprobs(R"(, "token_logprobs": )", positions);
    put_per_score(R"(, "top_logprobs": )", positions, [&](const Position& at) {
      const std::span likeliest = best(*at.score, count);
      std::vector<Candidate> candidates(likeliest.begin(), likeliest.end());
      if (std::ranges::find(likeliest, at.token, &Candidate::token) == likeliest.end())
        candidates.push_back({.token = at.token, .logprob = at.score->logprob});
      put_top_logprobs(candidates, at.token);
    });
    if (count > 0) put_top_ids(R"(, "top_token_ids": )", positions, count);
    out_ += '}';
  }

  void put_prompt_logprobs(const Result& result) {
    if (!label_.prompt_logprobs) return;
    const size_t count = *label_.prompt_logprobs;
    const Positions positions = prompt_positions({}, result);
    put_logprobs(R"(, "prompt_logprobs": )", positions);
    if (count == 0) return;
    put_per_score(R"(, "prompt_top_logprobs": )", positions,
                  [&](const Position& at) { put_top_logprobs(best(*at.score, count), std::nullopt); });
    put_top_ids(R"(, "prompt_top_token_ids": )", positions, count);
  }

  void put_choice(size_t index, const PromptLabel& prompt, const Result& result,
                  const Completion& completion) {
    const PromptLabel* echoed = label_.echo ? &prompt : nullptr;
    const std::string text = tokenizer_ ? choice_text(*tokenizer_, echoed, completion) : "";
    // OpenAI's type has no null text.
    put(R"({{"index": {}, "text": {}, "token_ids": )", index,
        tokenizer_ || label_.enveloped ? quote_json(text) : "null");
    put_each("[]", completion.tokens, [&](int32_t token) { put("{}", token); });
    put(R"(, "finish_reason": "{}", "logprobs": )",
        completion.finish_reason == FinishReason::Stop ? "stop" : "length");
    label_.logprobs ? put_choice_logprobs(echoed, result, completion, text) : put("null");
    if (results_.size() > 1 && &completion == result.completions.data()) put_prompt_logprobs(result);
    out_ += '}';
  }

  void put_body(const ResultLine& counts) {
    out_ += R"("choices": [)";
    for (size_t prompt = 0, index = 0; prompt < results_.size(); ++prompt) {
      for (const Completion& completion : results_[prompt].completions) {
        if (index > 0) out_ += ", ";
        put_choice(index++, label_.prompts[prompt], results_[prompt], completion);
      }
    }
    out_ += ']';
    if (results_.size() == 1) put_prompt_logprobs(results_[0]);
    put(R"(, "usage": {{"prompt_tokens": {}, "completion_tokens": {})", counts.prompt_tokens,
        counts.completion_tokens);
    if (label_.enveloped) put(R"(, "total_tokens": {})", counts.prompt_tokens + counts.completion_tokens);
    out_ += '}';
    if (!label_.warning.empty()) put(R"(, "warning": {})", quote_json(label_.warning));
  }

  const Label& label_;
  const std::vector<Result>& results_;
  const JobStamp& stamp_;
  const Tokenizer* tokenizer_;
  std::string out_;
};

}  // namespace

ResultLine format_result(const Label& label, const std::vector<Result>& results, const ResultFormat& format) {
  return Formatter(label, results, format).line();
}

}  // namespace lockstep
