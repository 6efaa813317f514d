#pragma once

#include "text/tokenizer.h"

namespace lockstep {

// For planning without a model's tokenizer. It begins a token at each space, and after 7 bytes without one,
// which gives about the usual count for English. Texts that begin alike get tokens that begin alike.
std::unique_ptr<Tokenizer> make_rough_tokenizer(int64_t vocab);

}  // namespace lockstep
