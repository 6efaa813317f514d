#pragma once

#include "protocol/request_parser.h"

namespace lockstep {

// The `text` of a choice. `echoed` is its prompt, or null without `echo`.
std::string choice_text(const Tokenizer& tokenizer, const PromptLabel* echoed, const Completion& completion);

// For each token of the echoed prompt and of the completion, the character of `text` in which it begins. A
// token that is not in the text, such as a start or end token, has the place where it would be.
std::vector<int64_t> text_offsets(const Tokenizer& tokenizer, const PromptLabel* echoed,
                                  const Completion& completion, std::string_view text);

}  // namespace lockstep
