#pragma once

#include "checkpoint/json_object.h"

namespace lockstep {

// A model's sizes as FasterTransformer's run ini and gpt_gemm state them.
struct GptjSizes {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t mlp_width = 0;
  int64_t vocab = 0;
  int64_t layers = 1;
  int64_t rotary_dim = 0;
  int32_t start_token = 0;
  int32_t end_token = 0;

  JsonObject as_config(const std::string& origin) const;  // The config.json of such a GPT-J.
};

}  // namespace lockstep
