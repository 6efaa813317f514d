#include "engine/request.h"

#include <algorithm>

#include "core/error.h"
#include "core/philox.h"

namespace lockstep {
namespace {

constexpr int64_t kMostTokens = 1 << 30;
constexpr size_t kMostStops = 1024;
constexpr int64_t kMostPromptCopies = 1 << 24;  // In tokens: each sample and beam holds the prompt.

void check_count(const char* field, int64_t value, int64_t lowest, int64_t highest) {
  if (value < lowest || value > highest)
    fail("{} must be from {} to {}, found {}", field, lowest, highest, value);
}

void check_number(const char* field, float value, float lowest, float highest) {
  if (!(value >= lowest && value <= highest)) {
    fail("{} must be from {} to {}, found {}", field, lowest, highest, value);
  }
}

void check_token(const char* field, int32_t token, int64_t vocab) {
  if (token < 0 || token >= vocab)
    fail("{} has the token id {}; this model's are 0 to {}", field, token, vocab - 1);
}

void check_tokens(const char* field, const Tokens& tokens, int64_t vocab) {
  for (const int32_t token : tokens) check_token(field, token, vocab);
}

void check_phrases(const char* field, const std::vector<Tokens>& phrases, int64_t vocab) {
  for (const Tokens& phrase : phrases) {
    if (phrase.empty()) fail("{} has an empty entry; each needs at least one token", field);
    check_tokens(field, phrase, vocab);
  }
}

}  // namespace

uint64_t derive_seed(uint64_t job_seed, int64_t position) {
  // The last counter word keeps these apart from token_bits().
  const PhiloxWords words =
      philox(job_seed, {{static_cast<uint32_t>(position), static_cast<uint32_t>(position >> 32), 0, 1}});
  return uint64_t{words.word[1]} << 32 | words.word[0];
}

void check_decoding(const Decoding& d) {
  check_count("max_tokens", d.max_tokens, 0, kMostTokens);
  check_count("min_tokens", d.min_tokens, 0, kMostTokens);
  check_count("n", d.n, 1, kMaxSamples);
  check_count("top_k", d.top_k, 0, INT32_MAX);
  check_count("no_repeat_ngram_size", d.no_repeat_ngram_size, 0, kMostTokens);
  check_count("beam_width", d.beam_width, 1, kMaxBeamWidth);
  check_count("logprobs", d.logprobs.value_or(0), 0, kMaxAlternatives);
  check_count("prompt_logprobs", d.prompt_logprobs.value_or(0), 0, kMaxAlternatives);
  check_number("temperature", d.temperature, 0, 1e6);
  check_number("top_p", d.top_p, 0, 1);
  check_number("min_p", d.min_p, 0, 1);
  check_number("repetition_penalty", d.repetition_penalty, 0.001, 1000);
  check_number("presence_penalty", d.presence_penalty, -1000, 1000);
  check_number("frequency_penalty", d.frequency_penalty, -1000, 1000);
  check_number("length_penalty", d.length_penalty, -10, 10);
  for (const auto& [token, bias] : d.logit_bias) check_number("each logit_bias", bias, -1e6, 1e6);
  if (d.beam_width > 1 && d.n > d.beam_width) {
    fail("n must be at most beam_width, which is {}, found {}", d.beam_width, d.n);
  }
  if (d.stop.size() > kMostStops) fail("stop may hold up to {} strings, found {}", kMostStops, d.stop.size());
  for (const std::string& text : d.stop) {
    if (text.empty()) fail("stop has an empty string, which would match everywhere");
  }
}

void check_request(const Request& request, const RequestLimits& limits) {
  const Decoding& d = request.decoding;
  check_decoding(d);
  const auto length = static_cast<int64_t>(request.prompt.size());
  if (length == 0) fail("prompt is empty, and this model has no start token to put in its place");
  // A prompt that is only scored does not run its last token, which therefore needs no position.
  const bool only_scored = d.max_tokens == 0 && d.prompt_logprobs;
  if (length + d.max_tokens > limits.max_length + (only_scored ? 1 : 0)) {
    fail("prompt has {} tokens{}; {} holds {}", length,
         length > limits.max_length ? "" : fmt::format(" and max_tokens is {}", d.max_tokens),
         limits.cache_sets_length ? "the cache that fits in memory" : "this model", limits.max_length);
  }
  if (const int64_t copies = d.sequences(); copies * length > kMostPromptCopies) {
    fail("the prompt's {} tokens times its {} samples or beams pass the limit of {}", length, copies,
         kMostPromptCopies);
  }
  check_tokens("prompt", request.prompt, limits.vocab);
  check_tokens("stop_token_ids", d.stop_token_ids, limits.vocab);
  check_phrases("bad_words", d.bad_phrases, limits.vocab);
  check_phrases("stop_words", d.stop_phrases, limits.vocab);
  for (const auto& [token, bias] : d.logit_bias) check_token("logit_bias", token, limits.vocab);
  if (!d.stop.empty() && !limits.has_tokenizer) {
    fail("stop needs a tokenizer, and this model has none. Give --tokenizer, or use stop_token_ids");
  }
}

}  // namespace lockstep
