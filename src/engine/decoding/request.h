#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backend/sampling.h"
#include "text/grammar/spec.h"

namespace lockstep {

using Tokens = std::vector<int32_t>;

inline constexpr int kMaxBeamWidth = kMaxAlternatives / 2;
// Of a prompt's tokens times its samples, beams or continuations.
inline constexpr int64_t kMostPromptCopies = 1 << 24;

struct TokenBias {
  int32_t token = 0;
  float bias = 0;
};

// How to continue a prompt. These are the defaults of the request fields; protocol/fields.cpp has their names
// and ranges, and docs/requests.md their meanings.
struct Decoding {
  int64_t max_tokens = 16;
  int64_t min_tokens = 0;
  int64_t n = 1;

  float temperature = 1;  // 0 is greedy.
  int64_t top_k = 0;      // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;

  float repetition_penalty = 1;  // On the tokens of prompt and output.
  float presence_penalty = 0;    // This and the next are on the output's.
  float frequency_penalty = 0;
  std::vector<TokenBias> logit_bias;  // Of distinct tokens.
  int64_t no_repeat_ngram_size = 0;
  std::vector<Tokens> bad_phrases;  // These may begin inside the prompt.
  Tokens allowed_tokens;            // Empty for all.
  GrammarSpec grammar;

  bool ignore_eos = false;
  Tokens stop_token_ids;
  std::vector<std::string> stop;  // Matched on the output's text.
  bool include_stop = false;      // Whether the text keeps the stop string or token that ended it.
  // Unset keeps special tokens in the text, but never one that ends it.
  std::optional<bool> skip_special_tokens;

  int64_t beam_width = 1;
  float length_penalty = 1;

  // How many alternatives to report beside each token's log-probability; unset for no report.
  std::optional<int64_t> logprobs;
  std::optional<int64_t> prompt_logprobs;

  int64_t sequences() const { return std::max(n, beam_width); }  // Samples or beams.
};

struct Request {
  Tokens prompt;
  Decoding decoding;
  // The first token of the prompt that prompt_logprobs covers. Those before it need no logits, so their cache
  // can come from another request.
  int64_t first_scored = 1;
};

struct ScoredToken {
  float logprob = 0;
  std::vector<Candidate> alternatives;
};

enum class FinishReason { Length, Stop };

struct Completion {
  Tokens tokens;     // All that were generated, an end token included.
  std::string text;  // By default without what ended it. Empty without a tokenizer.
  FinishReason finish_reason = FinishReason::Length;
  std::vector<ScoredToken> scores;  // One per token, if logprobs were asked for.
};

struct Result {
  std::string error;  // If set, the rest is empty.
  std::vector<Completion> completions;
  std::vector<ScoredToken> prompt_scores;  // From Request::first_scored on, if asked for.
};

// A request's own seed, from its job's seed and its position in the job.
uint64_t derive_seed(uint64_t job_seed, int64_t position);

struct RequestLimits {
  int64_t vocab = 0;
  int64_t max_length = 0;
  const char* length_set_by = "this model";  // For messages.
  bool has_tokenizer = false;
};

int64_t longest_prompt(const Decoding& decoding, const RequestLimits& limits);

// Throws an Error that names `field` for an id outside the vocabulary.
void check_tokens(const char* field, const Tokens& tokens, int64_t vocab);

// Throws an Error, which names the field, for a request that this model or its cache cannot run.
void check_request(const Request& request, const RequestLimits& limits);

}  // namespace lockstep
