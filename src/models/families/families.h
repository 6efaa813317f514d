#pragma once

#include "checkpoint/json_object.h"
#include "models/architecture.h"

// A family turns a config.json into a ModelSpec. Absent keys take the defaults that transformers has.

namespace lockstep {

struct Family {
  std::string_view model_type;
  ModelSpec (*read)(const JsonObject& config);
  // For a config that names no tokens.
  int32_t start_token;
  int32_t end_token;
  bool reads_windows = false;  // Otherwise a config that states one is refused.
};

// Those that read_architecture() knows. A test may add its own, before any model is opened.
std::vector<Family>& families();

// Throws for a family, or an option that changes the maths, that is not implemented.
Architecture read_architecture(const JsonObject& config);

ModelSpec read_gptj(const JsonObject& config);
ModelSpec read_codegen(const JsonObject& config);
ModelSpec read_gpt2(const JsonObject& config);
ModelSpec read_gpt_neox(const JsonObject& config);
ModelSpec read_llama(const JsonObject& config);
ModelSpec read_mistral(const JsonObject& config);
ModelSpec read_ministral3(const JsonObject& config);
ModelSpec read_qwen2(const JsonObject& config);
ModelSpec read_qwen3(const JsonObject& config);
ModelSpec read_phi3(const JsonObject& config);
ModelSpec read_granite(const JsonObject& config);
ModelSpec read_smollm3(const JsonObject& config);
ModelSpec read_gemma2(const JsonObject& config);
ModelSpec read_gemma3(const JsonObject& config);
ModelSpec read_opt(const JsonObject& config);
ModelSpec read_bloom(const JsonObject& config);
ModelSpec read_falcon(const JsonObject& config);
ModelSpec read_gpt_bigcode(const JsonObject& config);
ModelSpec read_mixtral(const JsonObject& config);
ModelSpec read_qwen3_moe(const JsonObject& config);
ModelSpec read_gpt_oss(const JsonObject& config);
ModelSpec read_jamba(const JsonObject& config);
ModelSpec read_granite_hybrid(const JsonObject& config);
ModelSpec read_nemotron_h(const JsonObject& config);
ModelSpec read_qwen3_5(const JsonObject& config);
ModelSpec read_qwen3_5_moe(const JsonObject& config);
ModelSpec read_mamba(const JsonObject& config);  // And FalconMamba.
ModelSpec read_mamba2(const JsonObject& config);

}  // namespace lockstep
