#include "protocol/logprobs_json.h"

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

}  // namespace

double cumulative_logprob(const std::vector<ScoredToken>& scores) {
  double sum = 0;
  for (const ScoredToken& score : scores) sum += printable_logprob(score.logprob);
  return sum;
}

// A token that has no text of its own is named by its bytes, as OpenAI does, or else by its id.
std::string LogprobsJson::token_name(int32_t token) const {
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
OrderedJson LogprobsJson::top_logprobs(std::span<const Candidate> candidates,
                                       std::optional<int32_t> chosen) const {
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

OrderedJson LogprobsJson::of_completion(const PromptLabel* echoed, const Result& result,
                                        const Completion& completion, std::string_view text) const {
  if (!label_.logprobs) return nullptr;
  const size_t count = *label_.logprobs;
  Positions positions = echoed != nullptr ? prompt_positions(echoed->tokens, result) : Positions();
  for (size_t i = 0; i < completion.tokens.size(); ++i)
    positions.push_back({completion.tokens[i], &completion.scores[i]});

  OrderedJson logprobs = object_with_room();
  OrderedJson& names = logprobs["tokens"] = OrderedJson::array();
  for (const Position& at : positions) names.push_back(token_name(at.token));
  logprobs["text_offset"] = tokenizer_
                                ? text_offsets(*tokenizer_, echoed, completion, text, label_.skips_special)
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

void LogprobsJson::add_prompt_logprobs(const Result& result, OrderedJson& object) const {
  if (!label_.prompt_logprobs) return;
  const size_t count = *label_.prompt_logprobs;
  const Positions positions = prompt_positions({}, result);
  object["prompt_logprobs"] = logprobs_of(positions);
  if (count == 0) return;
  object["prompt_top_logprobs"] = per_score(
      positions, [&](const Position& at) { return top_logprobs(best(*at.score, count), std::nullopt); });
  object["prompt_top_token_ids"] = top_ids_of(positions, count);
}

OrderedJson LogprobsJson::chat_entry(int32_t token, float logprob) const {
  const std::string_view bytes = tokenizer_->bytes_of(token);
  OrderedJson entry = object_with_room(4);
  entry["token"] = token_name(token);
  entry["logprob"] = printable_logprob(logprob);
  entry["bytes"] = std::vector<uint8_t>(bytes.begin(), bytes.end());
  return entry;
}

OrderedJson LogprobsJson::of_chat(const Completion& completion) const {
  if (!label_.logprobs) return nullptr;
  OrderedJson logprobs = object_with_room(1);
  OrderedJson& content = logprobs["content"] = OrderedJson::array();
  for (size_t i = 0; i < completion.tokens.size(); ++i) {
    const ScoredToken& score = completion.scores[i];
    OrderedJson& top = content.emplace_back(chat_entry(completion.tokens[i], score.logprob))["top_logprobs"] =
        OrderedJson::array();
    for (const Candidate& candidate : best(score, *label_.logprobs))
      top.push_back(chat_entry(candidate.token, candidate.logprob));
  }
  return logprobs;
}

}  // namespace lockstep
