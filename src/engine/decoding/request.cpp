#include "engine/decoding/request.h"

#include <algorithm>

#include "core/error.h"
#include "core/philox.h"

namespace lockstep {
namespace {

void check_token(const char* field, int32_t token, int64_t vocab) {
  if (token < 0 || token >= vocab)
    fail("{} has the token id {}; this model's are 0 to {}", field, token, vocab - 1);
}

}  // namespace

uint64_t derive_seed(uint64_t job_seed, int64_t position) {
  // The counter ends in 1 where that of token_bits() ends in 0, so no seed equals a sampler's draw.
  const PhiloxWords words =
      philox(job_seed, {{static_cast<uint32_t>(position), static_cast<uint32_t>(position >> 32), 0, 1}});
  return uint64_t{words.word[1]} << 32 | words.word[0];
}

void check_tokens(const char* field, const Tokens& tokens, int64_t vocab) {
  for (const int32_t token : tokens) check_token(field, token, vocab);
}

int64_t longest_prompt(const Decoding& d, const RequestLimits& limits) {
  // A prompt that is only scored does not run its last token, which therefore needs no position.
  const bool only_scored = d.max_tokens == 0 && d.prompt_logprobs;
  return limits.max_length - d.max_tokens + (only_scored ? 1 : 0);
}

void check_request(const Request& request, const RequestLimits& limits) {
  const Decoding& d = request.decoding;
  const auto length = static_cast<int64_t>(request.prompt.size());
  if (length == 0) fail("prompt is empty, and this model has no start token to put in its place");
  if (length > longest_prompt(d, limits)) {
    fail("prompt has {} tokens{}; {} holds {}", length,
         length > limits.max_length ? "" : fmt::format(" and max_tokens is {}", d.max_tokens),
         limits.length_set_by, limits.max_length);
  }
  if (const int64_t copies = d.sequences(); copies * length > kMostPromptCopies) {
    fail("the prompt's {} tokens times its {} samples or beams pass the limit of {}", length, copies,
         kMostPromptCopies);
  }
  check_tokens("prompt", request.prompt, limits.vocab);
  check_tokens("stop_token_ids", d.stop_token_ids, limits.vocab);
  check_tokens("allowed_token_ids", d.allowed_tokens, limits.vocab);
  for (const Tokens& phrase : d.bad_phrases) {
    if (phrase.empty()) fail("bad_words has an empty entry; each needs at least one token");
    check_tokens("bad_words", phrase, limits.vocab);
  }
  for (const auto& [token, bias] : d.logit_bias) check_token("logit_bias", token, limits.vocab);
  if (!d.stop.empty() && !limits.has_tokenizer) {
    fail("stop needs a tokenizer, and this model has none. Give --tokenizer, or use stop_token_ids");
  }
  if (d.grammar.constrains() && !limits.has_tokenizer)
    fail("structured output needs a tokenizer, and this model has none. Give --tokenizer");
}

}  // namespace lockstep
