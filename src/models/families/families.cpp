#include "models/families/families.h"

#include <algorithm>
#include <limits>

#include "checkpoint/layouts/multimodal.h"
#include "core/error.h"
#include "models/int4_rules.h"

namespace lockstep {
namespace {

// Ids outside the vocabulary are dropped: a model can neither emit nor read them.
std::vector<int32_t> read_tokens(const JsonObject& config, const std::string& key, int32_t fallback,
                                 int64_t vocab) {
  const bool named = config.has(key) || config.has_null(key);
  std::vector<int32_t> tokens;
  for (const int64_t id : named ? config.integers(key) : std::vector<int64_t>{fallback}) {
    if (id >= 0 && id < vocab) tokens.push_back(static_cast<int32_t>(id));
  }
  return tokens;
}

// transformers applies these keys to the attention of every family, in its masks and its cache.
void require_known_attention(const Family& family, const JsonObject& config, int64_t context) {
  if (!config.flag("is_causal", true)) config.refuse("is_causal", "true");
  const std::vector<std::string> layer_types = config.texts("layer_types");
  const auto is_full = [](const std::string& type) {
    return type == "full_attention" || type == "attention";
  };
  if (!layer_types.empty() && std::ranges::all_of(layer_types, is_full)) return;
  const auto require_whole_context = [&](const char* key) {
    if (config.integer(key, context, 1, std::numeric_limits<int64_t>::max()) >= context) return;
    config.refuse(key,
                  fmt::format("null or at least the context of {} tokens, since attention over a part of "
                              "it is not implemented this way for {}",
                              context, family.model_type));
  };
  if (!family.reads_windows && config.flag("use_sliding_window", true))
    require_whole_context("sliding_window");
  require_whole_context("attention_chunk_size");
}

// The scheduler knows one window, and one length at which the rotary changes.
void note_attention(const AttentionSpec& attention, const JsonObject& config, ModelInfo& info) {
  const auto agree = [&](int64_t& known, int64_t value, const char* what) {
    if (known > 0 && value > 0 && known != value)
      fail("{}: the layers' {} are {} and {}; expected one for all", config.origin(), what, known, value);
    known = std::max(known, value);
  };
  agree(info.window, attention.window, "sliding windows");
  agree(info.short_length, attention.rotary.short_length, "original rotary contexts");
}

Architecture read_family(const Family& family, const JsonObject& config) {
  Architecture architecture{family.read(config)};
  add_int4_rules(architecture.spec);
  const ModelSpec& spec = architecture.spec;
  ModelInfo& info = architecture.info;
  info.family = family.model_type;
  info.layers = std::ssize(spec.layers);
  info.width = spec.width;
  info.vocab = spec.vocab;
  info.max_positions = spec.max_positions;
  info.overflows_fp16 = spec.overflows_fp16;
  for (const LayerSpec& layer : spec.layers) {
    if (const auto* attention = layer.find_attention()) note_attention(*attention, config, info);
    for (const BlockFacts& block : facts_of(layer)) {
      if (block.cache) info.caches[*block.cache] = true;
    }
  }
  if (info.has_attention()) require_known_attention(family, config, spec.max_positions);
  info.end_tokens = read_tokens(config, "eos_token_id", family.end_token, info.vocab);
  const std::vector<int32_t> starts = read_tokens(config, "bos_token_id", family.start_token, info.vocab);
  if (!starts.empty()) info.start_token = starts.front();
  return architecture;
}

}  // namespace

std::vector<Family>& families() {
  static std::vector<Family> known = {
      {"gptj", read_gptj, 50256, 50256},
      {"codegen", read_codegen, 50256, 50256},
      {"gpt2", read_gpt2, 50256, 50256},
      {"gpt_neox", read_gpt_neox, 0, 2},
      {"gpt_bigcode", read_gpt_bigcode, 50256, 50256},
      {"opt", read_opt, 2, 2},
      {"bloom", read_bloom, 1, 2},
      {"falcon", read_falcon, 11, 11},
      {"llama", read_llama, 1, 2},
      {"mistral", read_mistral, 1, 2, true},
      {"ministral", read_mistral, 1, 2, true},
      {"ministral3", read_ministral3, 1, 2, true},
      {"qwen2", read_qwen2, -1, -1, true},
      {"qwen3", read_qwen3, -1, -1, true},
      {"phi3", read_phi3, 1, 32000, true},
      {"granite", read_granite, 1, 2},
      {"smollm3", read_smollm3, 128000, 128001, true},
      {"gemma2", read_gemma2, 2, 1, true},
      {"gemma3_text", read_gemma3, 2, 1, true},
      {"mixtral", read_mixtral, 1, 2, true},
      {"qwen3_moe", read_qwen3_moe, -1, -1, true},
      {"gpt_oss", read_gpt_oss, -1, -1, true},
      {"jamba", read_jamba, 1, 2},
      {"granitemoehybrid", read_granite_hybrid, 1, 2},
      {"nemotron_h", read_nemotron_h, 1, 2},
      {"qwen3_5_text", read_qwen3_5, -1, -1},
      {"qwen3_5_moe_text", read_qwen3_5_moe, -1, -1},
      {"mamba", read_mamba, 0, 0},
      {"falcon_mamba", read_mamba, 0, 0},
      {"mamba2", read_mamba2, 0, 2},
  };
  return known;
}

Architecture read_architecture(const JsonObject& config) {
  for (const char* key : {"per_layer_config", "pruned_heads"}) {
    if (!config.object(key).keys().empty()) config.refuse(key, "{}, since no family reads it");
  }
  const std::string model_type = config.text("model_type", "");
  std::string known;
  for (const Family& family : families()) {
    if (family.model_type == model_type) return read_family(family, config);
    known += fmt::format("{}{}", known.empty() ? "one of " : ", ", family.model_type);
  }
  for (const Wrapper& wrapper : kWrappers) known += fmt::format(", {}", wrapper.model_type);
  config.refuse("model_type", known);
}

}  // namespace lockstep
