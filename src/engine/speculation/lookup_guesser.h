#pragma once

#include "engine/decoding/guesser.h"

namespace lockstep {

// Guesses that a sample goes on as its latest tokens did before, in its own prompt and output or in the job's
// latest outputs; or as its grammar forces. `tokenizer` may be null, and must outlive it.
std::unique_ptr<Guesser> make_lookup_guesser(int64_t vocab, const Tokenizer* tokenizer);

}  // namespace lockstep
