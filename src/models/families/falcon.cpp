#include "models/families/config_keys.h"

namespace lockstep {
namespace {

AttentionSpec read_attention(const JsonObject& config, int64_t width, bool new_layout) {
  AttentionSpec attention = read_heads(config, "num_attention_heads", 71, width);
  if (new_layout) {
    attention.kv_heads = config.size("num_kv_heads", attention.heads);
    if (attention.heads % attention.kv_heads != 0)
      config.refuse("num_kv_heads", fmt::format("a divisor of {}", attention.heads));
  } else if (config.flag("multi_query", true)) {
    attention.kv_heads = 1;  // Whatever num_kv_heads says.
  }
  if (config.flag("alibi", false)) {
    // Falcon's own code scales the bias with the scores, and makes it in bf16 whatever the model's type.
    attention.alibi = {Alibi::for_heads(attention.heads).slopes, attention.scale, true};
  }
  return attention;
}

}  // namespace

// The old layout is that of Falcon-7B and Falcon-RW; the new one, of 11B, 40B and 180B.
ModelSpec read_falcon(const JsonObject& config) {
  ModelSpec model;
  const int64_t width = model.width = config.size(key_or_alias(config, "hidden_size", "n_embed"), 4544);
  model.vocab = config.size("vocab_size", 65024);
  model.max_positions = config.size("max_position_embeddings", 2048);
  model.epsilon = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5));
  model.tied_head = config.flag("tie_word_embeddings", true);
  model.name_ends("transformer.word_embeddings", "transformer.ln_f", "lm_head");

  const bool new_layout = config.flag("new_decoder_architecture", false);
  const bool parallel = config.flag("parallel_attn", true);
  if (new_layout && !parallel) config.refuse("parallel_attn", "true, with new_decoder_architecture");
  const int64_t most_norms = new_layout ? 2 : 1;
  const bool two_norms =
      parallel && config.integer("num_ln_in_parallel_attn", most_norms, 1, most_norms) == 2;
  const bool biased = config.flag("bias", false);
  AttentionSpec attention = read_attention(config, width, new_layout);
  MlpSpec mlp{config.size("ffn_hidden_size", 4 * width), read_activation(config, "activation", "gelu")};
  model.layers.resize(config.integer("num_hidden_layers", 32, 1, kMaxLayers));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = fmt::format("transformer.h.{}.", i);
    attention.split_by_kv_head(
        Affine::of(at + "self_attention.query_key_value", {attention.qkv_width(), width}, biased));
    attention.out = Affine::of(at + "self_attention.dense", {width, width}, biased);
    mlp.up = Affine::of(at + "mlp.dense_h_to_4h", {mlp.width, width}, biased);
    mlp.down = Affine::of(at + "mlp.dense_4h_to_h", {width, mlp.width}, biased);
    Affine mlp_norm;
    if (two_norms || !parallel)
      mlp_norm = model.norm_named(at + (parallel ? "ln_mlp" : "post_attention_layernorm"));
    model.layers[i] = {
        BlockSpec{model.norm_named(at + (two_norms ? "ln_attn" : "input_layernorm")), attention},
        BlockSpec{mlp_norm, mlp}, parallel};
  }
  if (attention.alibi.slopes.empty()) {
    set_rotary(model, read_whole_rotary(config, rotary_parameters(config), attention.head_dim,
                                        config.positive("rope_theta", 1e4)));
  }
  return model;
}

}  // namespace lockstep
