#include "models/families/llama.h"
#include "models/families/mamba_keys.h"

namespace lockstep {
namespace {

// The layers that `name`_layer_period and `name`_layer_offset pick.
struct EveryNth {
  EveryNth(const JsonObject& config, const std::string& name, int64_t default_period, int64_t default_offset)
      : period(config.size(name + "_layer_period", default_period)),
        offset(config.integer(name + "_layer_offset", default_offset, 0, kMaxDimension)) {
    if (offset >= period)
      config.refuse(name + "_layer_offset", fmt::format("less than the period, {}", period));
  }
  bool has(int64_t layer) const { return layer % period == offset; }

  int64_t period;
  int64_t offset;
};

}  // namespace

// Mamba in most layers and attention without positions in the rest, each followed by an MLP or by experts.
ModelSpec read_jamba(const JsonObject& stated) {
  const JsonObject config =
      stated.with_defaults(R"({"vocab_size": 65536, "intermediate_size": 14336, "num_key_value_heads": 8})");
  ModelSpec model = read_llama_without_rotary(config, "hidden_act");
  model.max_positions = config.size("max_position_embeddings", 262144);
  model.final_norm = model.norm_named("model.final_layernorm");
  MambaSpec mamba{read_hybrid_sizes(config, model.width, 16),
                  read_dt_rank(config, "mamba_dt_rank", model.width), model.epsilon, true};
  const char* count_key = key_or_alias(config, "num_experts", "num_local_experts");
  const bool has_experts = config.integer(count_key, 16, 0, kMaxExperts) > 1;
  ExpertsSpec experts = has_experts ? read_expert_counts(config, count_key, 16, 2) : ExpertsSpec{};
  experts.each = model.layers[0].mlp();
  const EveryNth attends(config, "attn", 8, 4);
  const EveryNth mixes(config, "expert", 2, 1);
  for (int64_t i = 0; i < std::ssize(model.layers); ++i) {
    LayerSpec& layer = model.layers[i];
    const std::string at = llama_layer(i) + "feed_forward.";
    mamba.prefix = llama_layer(i) + "mamba.";
    if (!attends.has(i)) layer.mixer.value().block = mamba;
    layer.feed_forward.value().norm_before = model.norm_named(llama_layer(i) + "pre_ff_layernorm");
    layer.mlp().name(at + "gate_proj", at + "up_proj", at + "down_proj", model.width);
    name_experts(experts, at + "router", at, model.width);
    if (has_experts && mixes.has(i)) layer.feed_forward.value().block = experts;
  }
  return model;
}

}  // namespace lockstep
