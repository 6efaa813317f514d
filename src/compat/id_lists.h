#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "engine/decoding/request.h"

// FasterTransformer's CSV files of token ids, also as spreadsheets save them. `name` begins each message, and
// every id must be below `vocab`.
namespace lockstep {

inline constexpr int64_t kMaxIdListBytes = 64'000'000;

// start_ids.csv: one prompt a line.
std::vector<Tokens> parse_prompts(std::string_view content, const std::string& name, int64_t vocab);

// bad_words.csv or stop_words.csv: all ids on one line and each phrase's end offset on a second, or else one
// phrase a line. docs/fastertransformer.md says how the two are told apart.
std::vector<Tokens> parse_phrases(std::string_view content, const std::string& name, int64_t vocab);

}  // namespace lockstep
