#pragma once

#include "engine/decoding/guesser.h"

namespace lockstep {

// The guess that a mask gives by itself: its only token, or the longest of several that all begin one text,
// as do those that a grammar allows within a key. `tokenizer` may be null.
std::optional<Guess> forced_token(std::span<const uint32_t> mask, const Tokenizer* tokenizer);

}  // namespace lockstep
