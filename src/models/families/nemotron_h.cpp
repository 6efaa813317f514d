#include <nlohmann/json.hpp>

#include "models/families/llama.h"
#include "models/families/mamba_keys.h"

namespace lockstep {
namespace {

// A letter for each layer: M for Mamba-2, * for attention, - for an MLP and E for experts.
std::string read_pattern(const JsonObject& config) {
  const char* key = key_or_alias(config, "layers_block_type", "layer_types");
  std::string pattern;
  for (const std::string& type : config.texts(key)) {
    pattern += type == "mamba" || type == "linear_attention"     ? 'M'
               : type == "attention" || type == "full_attention" ? '*'
               : type == "mlp"                                   ? '-'
               : type == "moe"                                   ? 'E'
                                                                 : '?';
  }
  if (!config.has(key)) {
    key = "hybrid_override_pattern";
    pattern = config.text(key, "ME*-");
  }
  if (std::ssize(pattern) > kMaxLayers || pattern.find_first_not_of("M*-E") != std::string::npos ||
      pattern.find_first_of("M*") == std::string::npos) {
    config.refuse(key, fmt::format("up to {} layers of mamba (M), attention (*), mlp (-) and moe (E), with "
                                   "some of the first two kinds",
                                   kMaxLayers));
  }
  return pattern;
}

Mamba2Spec read_mamba_layer(const JsonObject& config, const std::string& at, int64_t width) {
  require_silu(config, "mamba_hidden_act");
  const auto key = [&](const char* own, const char* older) { return key_or_alias(config, own, older); };
  const int64_t heads = config.integer("mamba_num_heads", 128, 1, kMaxHeads);
  Mamba2Spec mamba{{.prefix = at,
                    .width = width,
                    .channels = heads * config.integer("mamba_head_dim", 64, 1, kMaxHeadDim),
                    .state_size = config.integer("ssm_state_size", 128, 1, kMaxStateSize),
                    .taps = config.integer(key("conv_kernel", "mamba_d_conv"), 4, 1, kMaxConvTaps),
                    .projection_bias = config.flag("use_bias", false),
                    .conv_bias = config.flag(key("use_conv_bias", "mamba_conv_bias"), true)},
                   heads};
  read_groups(config, key("n_groups", "mamba_n_groups"), 8, mamba);
  read_dt_limits(config, key("time_step_limit", "mamba_dt_limit"), mamba);
  return mamba;
}

MlpSpec read_mlp(const JsonObject& config, const std::string& at, int64_t hidden, int64_t width,
                 bool has_bias) {
  MlpSpec mlp{hidden, read_activation(config, "mlp_hidden_act", "relu2")};
  mlp.name("", at + "up_proj", at + "down_proj", width, has_bias);
  return mlp;
}

RouteArgs read_routing_rule(const JsonObject& config, const ExpertsSpec& experts) {
  const int64_t groups = config.integer("n_group", 1, 1, experts.count);
  if (experts.count % groups != 0 || (groups > 1 && groups == experts.count))
    config.refuse("n_group",
                  fmt::format("a divisor of {} experts that leaves two or more in each", experts.count));
  const int64_t chosen_groups = config.integer("topk_group", 1, 1, groups);
  if (chosen_groups * (experts.count / groups) < experts.chosen)
    config.refuse("topk_group",
                  fmt::format("enough groups to hold the {} experts of a token", experts.chosen));
  return {.by_sigmoid = true,
          .groups = groups,
          .chosen_groups = chosen_groups,
          .normalizes = config.flag("norm_topk_prob", true),
          .scale = static_cast<float>(config.positive("routed_scaling_factor", 1))};
}

ExpertsSpec read_experts(const JsonObject& config, const std::string& at, int64_t width) {
  const bool has_bias = config.flag("mlp_bias", false);
  const int64_t latent = config.size("moe_latent_size", width);
  ExpertsSpec experts =
      read_expert_counts(config, key_or_alias(config, "n_routed_experts", "num_local_experts"), 8, 2);
  experts.rule = read_routing_rule(config, experts);
  experts.router = Affine::of(at + "gate", {experts.count, width}, false);
  experts.choice_bias = {at + "gate.e_score_correction_bias", {experts.count}};
  experts.each = read_mlp(config, at + "experts." + ExpertsSpec::kNumber + ".",
                          config.size("moe_intermediate_size", 7688), latent, false);
  experts.shared = read_mlp(config, at + "shared_experts.",
                            config.size("moe_shared_expert_intermediate_size", 7688), width, has_bias);
  if (config.has("moe_latent_size")) {
    experts.to_latent = Affine::of(at + "fc1_latent_proj", {latent, width}, has_bias);
    experts.from_latent = Affine::of(at + "fc2_latent_proj", {width, latent}, has_bias);
  }
  return experts;
}

AttentionSpec read_attention_layer(const JsonObject& stated, const std::string& at, int64_t width) {
  // Some of NVIDIA's configs give the head size as attention_head_dim, which transformers does not read.
  JsonObject config = stated.with_defaults(R"({"num_key_value_heads": 8, "head_dim": 128})");
  if (!stated.has("head_dim") && stated.has("attention_head_dim"))
    config = config.with("head_dim", stated.size("attention_head_dim"));
  AttentionSpec attention = read_attention(config, width);
  name_attention(attention, at, width, false);
  return attention;
}

}  // namespace

// Each layer is one block: Mamba-2, attention without positions, an MLP or experts. No MLP has a gate.
ModelSpec read_nemotron_h(const JsonObject& config) {
  ModelSpec model{.norm = NormKind::Rms};
  const int64_t width = model.width = config.size("hidden_size", 4096);
  model.vocab = config.size("vocab_size", 131072);
  model.max_positions = config.size("max_position_embeddings", 4096);
  model.epsilon = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5));
  model.tied_head = config.flag("tie_word_embeddings", false);
  model.name_ends("backbone.embeddings", "backbone.norm_f", "lm_head");
  for (const char kind : read_pattern(config)) {
    const std::string layer_at = fmt::format("backbone.layers.{}.", model.layers.size());
    const std::string at = layer_at + "mixer.";
    BlockSpec block{model.norm_named(layer_at + "norm")};
    if (kind == 'M') block.block = read_mamba_layer(config, at, width);
    if (kind == '*') block.block = read_attention_layer(config, at, width);
    if (kind == 'E') block.block = read_experts(config, at, width);
    if (kind == '-')
      block.block = read_mlp(config, at, config.size("intermediate_size", 21504), width,
                             config.flag("mlp_bias", false));
    LayerSpec& layer = model.layers.emplace_back();
    (kind == 'M' || kind == '*' ? layer.mixer : layer.feed_forward) = block;
  }
  return model;
}

}  // namespace lockstep
