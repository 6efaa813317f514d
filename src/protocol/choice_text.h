#pragma once

#include "protocol/label.h"

namespace lockstep {

// The `text` of one entry in a result's `choices`: the completion, after the prompt if the request set
// `echo`. `echoed` is that prompt, or null without `echo`.
std::string choice_text(const Tokenizer& tokenizer, const PromptLabel* echoed, const Completion& completion);

// OpenAI's `text_offset`: for each token of the echoed prompt and of the completion, the index of the Unicode
// character of `text` in which it begins. A token that is not in the text, such as a start or end token, gets
// the index where it would be.
std::vector<int64_t> text_offsets(const Tokenizer& tokenizer, const PromptLabel* echoed,
                                  const Completion& completion, std::string_view text, bool skips_special);

}  // namespace lockstep
