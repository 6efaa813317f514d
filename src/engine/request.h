#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backend/choice.h"

namespace lockstep {

using Tokens = std::vector<int32_t>;

inline constexpr int kMaxBeamWidth = kMaxAlternatives / 2;
inline constexpr int kMaxSamples = 1024;

// How to continue a prompt. Defaults and meanings are those of docs/requests.md.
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
  float presence_penalty = 0;    // On the output's; on the prompt's too with `presence_counts_prompt`.
  float frequency_penalty = 0;
  bool presence_counts_prompt = false;
  std::map<int32_t, float> logit_bias;
  int64_t no_repeat_ngram_size = 0;
  std::vector<Tokens> bad_phrases;  // Like stop_phrases, these may begin inside the prompt.

  bool ignore_eos = false;
  Tokens stop_token_ids;
  std::vector<std::string> stop;     // Matched on the output's text.
  std::vector<Tokens> stop_phrases;  // Matched on tokens, whatever min_tokens is; they stay in the output.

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
};

struct ScoredToken {
  float logprob = 0;
  std::vector<Candidate> alternatives;
};

enum class FinishReason { Length, Stop };

struct Completion {
  Tokens tokens;     // All that were generated, an end token included.
  std::string text;  // Without the end token, and cut before a stop string. Empty without a tokenizer.
  FinishReason finish_reason = FinishReason::Length;
  std::vector<ScoredToken> scores;  // One per token, if logprobs were asked for.
};

struct Result {
  std::string error;  // If set, the rest is empty.
  std::vector<Completion> completions;
  std::vector<ScoredToken> prompt_scores;  // From the prompt's second token on, if asked for.
};

// A request's own seed, from its job's seed and its position in the job.
uint64_t derive_seed(uint64_t job_seed, int64_t position);

struct RequestLimits {
  int64_t vocab = 0;
  int64_t max_length = 0;
  bool cache_sets_length = false;  // Memory, not the model, is what bounds max_length.
  bool has_tokenizer = false;
};

// Throws an Error that names the field, what it may be and what it is.
void check_decoding(const Decoding& decoding);
void check_request(const Request& request, const RequestLimits& limits);

}  // namespace lockstep
