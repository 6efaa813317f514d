#pragma once

#include "core/json.h"
#include "text/settings.h"

namespace lockstep::text {

// Rewrites the steps of a tokenizer.json, so that they put a space before a text where `add_prefix_space` and
// `legacy` say. Returns whether decoding should take that space off, if the file's decoder no longer knows.
std::optional<bool> apply_prefix_space(const Settings& settings, Json& root);

}  // namespace lockstep::text
