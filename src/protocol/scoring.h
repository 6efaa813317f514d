#pragma once

#include "protocol/request_parser.h"

namespace lockstep {

// The token that stands before a text with no context: the tokenizer's start token, or else its end token.
// lm-evaluation-harness calls it the prefix token. Negative if there is none, which scoring_request()
// refuses.
int32_t prefix_token(const Tokenizer* tokenizer, std::optional<int32_t> models_start_token);

// The ids of a text to be scored. One that spells the prefix token first gets no second from the tokenizer.
Tokens encode_for_scoring(const Tokenizer& tokenizer, const std::vector<std::string>& pieces,
                          bool add_special, int32_t prefix);

// Gives the log-probabilities of `scored` after `context`, and generates nothing.
Request scoring_request(std::span<const int32_t> context, std::span<const int32_t> scored,
                        int64_t alternatives);

// What continuations follow: a text, or else ids.
struct ScoringContext {
  std::vector<std::string> pieces;  // Of the text, as Tokenizer::encode_pieces() takes them.
  Tokens ids;
  std::span<const std::string> control_tokens;  // Of a chat. A continuation that spells one means the text.
};

// Adds one request for each of the body's continuations. Texts are joined and cut as docs/scoring.md says.
void add_continuations(const OrderedJson& body, ScoringContext context, const Fields& fields,
                       const RequestParser::Model& model, ParsedLine& parsed);

}  // namespace lockstep
