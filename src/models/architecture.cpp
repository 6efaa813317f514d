#include "models/architecture.h"

#include <algorithm>

#include "core/error.h"
#include "models/decoder.h"
#include "models/mamba.h"

namespace lockstep {
namespace {

struct Family {
  std::string_view model_type;
  Architecture (*read)(const JsonObject& config);
  // transformers' defaults, for a config that names no tokens.
  int32_t start_token;
  int32_t end_token;
};

constexpr Family kFamilies[] = {
    {"gptj", read_gptj, 50256, 50256},  {"codegen", read_codegen, 50256, 50256},
    {"gpt2", read_gpt2, 50256, 50256},  {"gpt_neox", read_gpt_neox, 0, 2},
    {"llama", read_llama, 1, 2},        {"mamba", read_mamba, 0, 0},
    {"falcon_mamba", read_mamba, 0, 0}, {"mamba2", read_mamba2, 0, 2},
};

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

}  // namespace

Architecture read_architecture(const JsonObject& config) {
  if (config.has("quantization_config")) {
    config.refuse("quantization_config", "an unquantized checkpoint, which --quantize can then shrink");
  }
  for (const char* key : {"per_layer_config", "pruned_heads"}) {
    if (!config.object(key).keys().empty()) config.refuse(key, "{}, since all layers must be alike");
  }
  const std::string model_type = config.text("model_type", "");
  std::string known;
  for (const Family& family : kFamilies) {
    known += fmt::format("{}{}", known.empty() ? "one of " : ", ", family.model_type);
    if (family.model_type != model_type) continue;
    Architecture architecture = family.read(config);
    ModelInfo& info = architecture.info;
    info.family = model_type;
    info.end_tokens = read_tokens(config, "eos_token_id", family.end_token, info.vocab);
    const std::vector<int32_t> starts = read_tokens(config, "bos_token_id", family.start_token, info.vocab);
    if (!starts.empty()) info.start_token = starts.front();
    return architecture;
  }
  config.refuse("model_type", known);
}

void check_rank_count(const Architecture& architecture, int ranks) {
  const ModelInfo& info = architecture.info;
  // Every rank needs a share of each of these too, however unequal.
  const int64_t most = std::min(info.vocab, info.mlp_width > 0 ? info.mlp_width : info.vocab);
  const auto works = [&](int64_t count) { return architecture.split_count % count == 0 && count <= most; };
  if (ranks >= 1 && works(ranks)) return;
  std::string counts = "1";
  for (int64_t count = 2; count <= std::min<int64_t>(architecture.split_count, 128); ++count) {
    if (works(count)) counts += fmt::format(", {}", count);
  }
  fail("this {} model cannot be split over {} ranks: it has {} {}. Rank counts that work: {}", info.family,
       ranks, architecture.split_count, architecture.split_unit, counts);
}

std::vector<Weight> list_weights(const Architecture& architecture, const ModelLayout& layout) {
  Builder::Arenas measuring;
  Builder builder(nullptr, layout, measuring);
  architecture.build(builder);
  return builder.weights();
}

}  // namespace lockstep
