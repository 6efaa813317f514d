#pragma once

#include "protocol/label.h"

namespace lockstep {

double cumulative_logprob(const std::vector<ScoredToken>& scores);

// The log-probabilities of one request's results, in OpenAI's forms.
class LogprobsJson {
 public:
  // `tokenizer` may be null, except for a chat.
  LogprobsJson(const Label& label, const Tokenizer* tokenizer) : label_(label), tokenizer_(tokenizer) {}

  // These give a choice's `logprobs`, which is null unless it was asked for. `echoed` and `text` are as in
  // text_offsets().
  OrderedJson of_completion(const PromptLabel* echoed, const Result& result, const Completion& completion,
                            std::string_view text) const;
  OrderedJson of_chat(const Completion& completion) const;
  // Adds nothing unless they were asked for.
  void add_prompt_logprobs(const Result& result, OrderedJson& object) const;

 private:
  std::string token_name(int32_t token) const;
  OrderedJson top_logprobs(std::span<const Candidate> candidates, std::optional<int32_t> chosen) const;
  OrderedJson chat_entry(int32_t token, float logprob) const;

  const Label& label_;
  const Tokenizer* tokenizer_;
};

}  // namespace lockstep
