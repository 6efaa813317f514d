#pragma once

#include "text/pipeline.h"
#include "text/settings.h"

namespace lockstep::text {

// Gives the pipeline the added and special tokens of the settings, its end token, and the BOS and EOS that
// they ask for around a text. The pipeline already holds what the tokenizer's own file says about these.
void add_stated_tokens(const Settings& settings, const Vocabulary& vocabulary, Pipeline& pipeline);

}  // namespace lockstep::text
