#pragma once

#include "checkpoint/formats/ini.h"
#include "compat/gptj_sizes.h"
#include "engine/decoding/request.h"
#include "engine/run_options.h"

namespace lockstep {

// What a gptj_config.ini asks for.
struct GptjSettings {
  GptjSizes sizes;
  RunOptions options;          // Its tensor_ranks is tensor_para_size.
  Decoding decoding;           // With the ini's seed, from which each row derives its own.
  float presence_penalty = 0;  // For GptjRules.
  int64_t batch = 0;
};

// Throws for a value that is out of range, or that would change the output in a way that is not implemented.
GptjSettings read_gptj_settings(const Ini& ini);

// Warns of sections and keys that nothing reads, which are often mistyped ones.
void warn_of_unknown_names(const Ini& ini);

// Throws, with both values, if a size in the ini is not the checkpoint's, or if its rows are too long for it.
void check_against_model(const Ini& ini, const ModelSource& source, int64_t row_length);

// Throws if rows of the longest prompt plus the output would pass a limit in the ini.
void check_length(const Ini& ini, int64_t prompt_tokens);

}  // namespace lockstep
