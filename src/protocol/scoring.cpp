#include "protocol/scoring.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "protocol/idle_fields.h"
#include "protocol/json_values.h"
#include "protocol/truncation.h"

namespace lockstep {
namespace {

constexpr size_t kMostContinuations = 1024;
constexpr int32_t kNoToken = -1;

// What Python's str.rstrip() removes, since the harness cuts with that.
constexpr std::string_view kWhiteSpace[] = {
    " ",      "\n",     "\t",     "\r",     "\v",     "\f",     "\x1c",   "\x1d",   "\x1e",   "\x1f",
    "\u0085", "\u00a0", "\u1680", "\u2000", "\u2001", "\u2002", "\u2003", "\u2004", "\u2005", "\u2006",
    "\u2007", "\u2008", "\u2009", "\u200a", "\u2028", "\u2029", "\u202f", "\u205f", "\u3000"};

std::string_view without_trailing_space(std::string_view text) {
  for (;;) {
    const auto* space = std::ranges::find_if(kWhiteSpace, [&](auto each) { return text.ends_with(each); });
    if (space == std::end(kWhiteSpace)) return text;
    text.remove_suffix(space->size());
  }
}

// Starts a new piece at each control token that `text` spells, so that it stays text, as in a message.
void append_as_plain_text(const std::string& text, std::span<const std::string> controls,
                          std::vector<std::string>& pieces) {
  std::set<size_t> cuts;
  for (const std::string& spelling : controls) {
    for (size_t at = text.find(spelling); at != text.npos; at = text.find(spelling, at + 1)) cuts.insert(at);
  }
  size_t begin = 0;
  for (const size_t cut : cuts) {
    pieces.back().append(text, begin, cut - begin);
    pieces.emplace_back();
    begin = cut;
  }
  pieces.back().append(text, begin);
}

std::string fields_without_effect(const OrderedJson& body) {
  static const std::set<std::string> kUsed = {
      "prompt",   "messages",           "continuations",          "model",
      "logprobs", "add_special_tokens", "truncate_prompt_tokens", "return_token_ids"};
  std::vector<std::string> unused;
  for (const auto& [name, value] : body.items()) {
    const bool steers_calls = name == "tool_choice" || name == "parallel_tool_calls";
    const bool shapes_chat =
        !steers_calls && std::ranges::any_of(request_fields(), [&key = name](const Field& field) {
          return field.only_chat && key == field.name;
        });
    if (!value.is_null() && !kUsed.contains(name) && !shapes_chat && !is_idle_field(name, value))
      unused.push_back(name);
  }
  if (unused.empty()) return "";
  return fmt::format("continuations are only scored, so these have no effect: {}", fmt::join(unused, ", "));
}

// The ids of a context and of one continuation.
struct Pair {
  Tokens context;
  Tokens continuation;
  bool spans_join = false;  // A token of the joined text has bytes of both.
};

class Joiner {
 public:
  Joiner(ScoringContext context, bool add_special, const RequestParser::Model& model)
      : context_(std::move(context)), add_special_(add_special), model_(model) {}

  Pair with_ids(Tokens ids) {
    if (!context_.pieces.empty() && context_.ids.empty()) context_.ids = encode(context_.pieces);
    return {context_.ids.empty() ? Tokens{prefix()} : context_.ids, std::move(ids)};
  }

  Pair with_text(const std::string& text) {
    const Tokenizer& tokenizer = model_.tokenizer_for("a continuation");
    if (context_.pieces.empty()) {
      Pair pair = with_ids(tokenizer.encode(text, false));
      if (context_.ids.empty() && pair.continuation.size() > 1 && pair.continuation[0] == prefix())
        pair.continuation.erase(pair.continuation.begin());
      return pair;
    }
    const Tokens& before = stripped_ids();
    std::vector<std::string> pieces = context_.pieces;
    append_as_plain_text(text, context_.control_tokens, pieces);
    const Tokens whole = encode(pieces);
    const auto cut = whole.begin() + std::min(std::ssize(before), std::ssize(whole));
    return {before.empty() ? Tokens{prefix()} : before,
            {cut, whole.end()},
            !std::equal(before.begin(), before.end(), whole.begin(), cut)};
  }

 private:
  int32_t prefix() const { return prefix_token(model_.tokenizer, model_.start_token); }

  Tokens encode(const std::vector<std::string>& pieces) const {
    return encode_for_scoring(model_.tokenizer_for("prompt"), pieces, add_special_, prefix());
  }

  // White space at the context's end belongs to the next word's token.
  const Tokens& stripped_ids() {
    if (stripped_ids_) return *stripped_ids_;
    std::vector<std::string> pieces = context_.pieces;
    pieces.back().resize(without_trailing_space(pieces.back()).size());
    return stripped_ids_.emplace(encode(pieces));
  }

  ScoringContext context_;
  bool add_special_;
  const RequestParser::Model& model_;
  std::optional<Tokens> stripped_ids_;
};

void check_pair(const Pair& pair, size_t index, const RequestLimits& limits) {
  if (pair.continuation.empty()) {
    fail("continuations[{}] has no token to score, since it {}", index,
         pair.spans_join ? "merges into the prompt's last token. Begin it with a space, or give ids"
                         : "is empty");
  }
  check_tokens("continuations", pair.continuation, limits.vocab);
  // The last token is only scored, so it takes no position.
  if (std::ssize(pair.context) + std::ssize(pair.continuation) > limits.max_length + 1) {
    fail("prompt has {} tokens and continuations[{}] has {}; {} holds {}", pair.context.size(), index,
         pair.continuation.size(), limits.length_set_by, limits.max_length);
  }
}

}  // namespace

int32_t prefix_token(const Tokenizer* tokenizer, std::optional<int32_t> models_start_token) {
  if (tokenizer != nullptr) {
    const NamedTokens& named = tokenizer->named_tokens();
    const auto start = named.by_role.find("bos_token");
    if (start != named.by_role.end() && named.special.contains(start->second))
      return named.special.at(start->second);
    if (const std::optional<int32_t> end = tokenizer->end_token()) return *end;
  }
  return models_start_token.value_or(kNoToken);
}

Tokens encode_for_scoring(const Tokenizer& tokenizer, const std::vector<std::string>& pieces,
                          bool add_special, int32_t prefix) {
  const bool has_prefix =
      prefix >= 0 && tokenizer.is_special(prefix) && pieces.front().starts_with(tokenizer.bytes_of(prefix));
  return tokenizer.encode_pieces(pieces, add_special && !has_prefix);
}

Request scoring_request(std::span<const int32_t> context, std::span<const int32_t> scored,
                        int64_t alternatives) {
  if (context.front() == kNoToken)
    fail("there is no context to score after, and this model has no start token to put in its place");
  Request request{.prompt = {context.begin(), context.end()},
                  .decoding = {.max_tokens = 0, .prompt_logprobs = alternatives},
                  .first_scored = std::ssize(context)};
  request.prompt.insert(request.prompt.end(), scored.begin(), scored.end());
  return request;
}

void add_continuations(const OrderedJson& body, ScoringContext context, const Fields& fields,
                       const RequestParser::Model& model, ParsedLine& parsed) {
  const OrderedJson& list = body.at("continuations");
  if (!list.is_array() || list.empty() || list.front().is_number())
    fail("continuations must be a list of texts or of lists of token ids, found {}", describe(list));
  if (list.size() > kMostContinuations)
    fail("continuations may hold up to {}, found {}", kMostContinuations, list.size());
  Label& label = parsed.label;
  label.add_warning(fields_without_effect(body));
  Joiner joiner(std::move(context), fields.add_special_tokens, model);
  bool warned_of_join = false;
  for (size_t i = 0; i < list.size(); ++i) {
    const bool is_text = list[i].is_string();
    Pair pair = is_text ? joiner.with_text(list[i].get_ref<const std::string&>())
                        : joiner.with_ids(named(fmt::format("continuations[{}], if it is not a text,", i),
                                                [&] { return token_list(list[i]); }));
    truncate_prompt(pair.context, fields, model.limits.max_length + 1 - std::ssize(pair.continuation), label);
    check_pair(pair, i, model.limits);
    if (std::ssize(pair.context) * std::ssize(list) > kMostPromptCopies) {
      fail("the prompt's {} tokens times its {} continuations pass the limit of {}", pair.context.size(),
           list.size(), kMostPromptCopies);
    }
    if (pair.spans_join && !std::exchange(warned_of_join, true)) {
      label.add_warning(
          fmt::format("a token spans the join of the prompt and continuations[{}], so only the tokens after "
                      "it are scored",
                      i));
    }
    // The best token at each position says whether the continuation is the greedy one.
    const Request& request = parsed.requests.emplace_back(
        scoring_request(pair.context, pair.continuation, std::max<int64_t>(label.logprobs.value_or(0), 1)));
    check_request(request, model.limits);
    if (i == 0)
      label.prompts = {{std::ssize(pair.context), fields.return_token_ids ? pair.context : Tokens()}};
    std::string text = is_text ? list[i].get<std::string>() : "";
    if (!is_text && model.tokenizer != nullptr)
      text = decode_continuation(*model.tokenizer, pair.continuation);
    label.continuations.push_back({std::move(pair.continuation), std::move(text)});
  }
}

}  // namespace lockstep
