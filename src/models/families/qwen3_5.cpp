#include "models/families/llama.h"
#include "models/families/mamba_keys.h"

namespace lockstep {
namespace {

DeltaNetSpec read_delta_net(const JsonObject& config, int64_t width) {
  require_silu(config, "hidden_act");
  require_silu(config, "output_gate_type");
  DeltaNetSpec net{.width = width,
                   .key_heads = config.integer("linear_num_key_heads", 16, 1, kMaxHeads),
                   .heads = config.integer("linear_num_value_heads", 32, 1, kMaxHeads),
                   .key_dim = config.integer("linear_key_head_dim", 128, 1, kMaxStateSize),
                   .value_dim = config.integer("linear_value_head_dim", 128, 1, kMaxStateSize),
                   .taps = config.integer("linear_conv_kernel_dim", 4, 1, kMaxConvTaps)};
  if (net.heads % net.key_heads != 0)
    config.refuse("linear_num_value_heads", fmt::format("a multiple of the {} key heads", net.key_heads));
  return net;
}

// q_proj holds each head's query and then its gate.
void add_gate(AttentionSpec& attention, const std::string& module, int64_t width) {
  const Affine both = Affine::of(module, {2 * attention.q_width(), width}, !attention.q.bias.absent());
  const int64_t dim = attention.head_dim;
  attention.q = both.part({"q", 0, attention.q_width(), dim, 2 * dim});
  attention.gate = both.part({"gate", dim, attention.q_width(), dim, 2 * dim});
}

}  // namespace

// Gated delta nets, with gated attention in every fourth layer. Most norms multiply by 1 + their weight.
ModelSpec read_qwen3_5(const JsonObject& stated) {
  const JsonObject config = stated.with_defaults(R"({"vocab_size": 248320, "intermediate_size": 12288,
      "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768})");
  if (!config.flag("attn_output_gate", true)) config.refuse("attn_output_gate", "true");
  ModelSpec model = read_llama_without_rotary(config, "hidden_act");
  add_head_norms(model, 1);
  // The mrope keys give an image's tokens three positions. For text all three are equal.
  const JsonObject parameters = rotary_parameters(config);
  const double fraction =
      parameters.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 0.25));
  set_rotary(model, read_rotary(config, parameters,
                                rotated_dims(config, model.layers[0].attention().head_dim, fraction),
                                config.positive("rope_theta", 1e4)));
  model.final_norm.weight.offset = 1;
  DeltaNetSpec net = read_delta_net(config, model.width);
  const int64_t period = config.size("full_attention_interval", 4);
  const std::vector<bool> recurrent = read_recurrent_layers(
      config, "layer_types", model.layers.size(), [&](int64_t layer) { return (layer + 1) % period != 0; });
  for (size_t i = 0; i < model.layers.size(); ++i) {
    LayerSpec& layer = model.layers[i];
    layer.mixer.value().norm_before.weight.offset = layer.feed_forward.value().norm_before.weight.offset = 1;
    add_gate(layer.attention(), llama_layer(i) + "self_attn.q_proj", model.width);
    net.prefix = llama_layer(i) + "linear_attn.";
    if (recurrent[i]) layer.mixer.value().block = net;
  }
  return model;
}

// The same with experts, and a shared one that has a gate of its own.
ModelSpec read_qwen3_5_moe(const JsonObject& config) {
  ModelSpec model = read_qwen3_5(
      config.with_defaults(R"({"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2})"));
  ExpertsSpec experts = read_expert_counts(config, "num_experts", 256, 8);
  experts.rule.normalizes = true;
  experts.each = {config.size("moe_intermediate_size", 512), Activation::SiluGate};
  MlpSpec shared{config.size("shared_expert_intermediate_size", 512), Activation::SiluGate};
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = llama_layer(i) + "mlp.";
    const std::string shared_at = at + "shared_expert.";
    name_experts(experts, at + "gate", at, model.width);
    shared.name(shared_at + "gate_proj", shared_at + "up_proj", shared_at + "down_proj", model.width);
    experts.shared = shared;
    experts.shared_gate = {at + "shared_expert_gate.weight", {1, model.width}};
    model.layers[i].feed_forward.value().block = experts;
  }
  return model;
}

}  // namespace lockstep
