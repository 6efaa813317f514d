#include "models/families/config_keys.h"

namespace lockstep {

ModelSpec read_bloom(const JsonObject& config) {
  // transformers then leaves out two biases of each layer.
  if (config.flag("slow_but_exact", false) && config.size("pretraining_tp", 1) > 1)
    config.refuse("slow_but_exact", "false");
  ModelSpec model;
  const int64_t width = model.width = config.size(key_or_alias(config, "hidden_size", "n_embed"), 64);
  model.vocab = config.size("vocab_size", 250880);
  // ALiBi sets no limit, and most configs state none. The models were trained on 2,048 tokens.
  model.max_positions = config.size(key_or_alias(config, "seq_length", "max_position_embeddings"), 2048);
  model.epsilon = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5));
  model.tied_head = config.flag("tie_word_embeddings", true);
  model.name_ends("transformer.word_embeddings", "transformer.ln_f", "lm_head");
  model.embedding_norm = model.norm_named("transformer.word_embeddings_layernorm");

  AttentionSpec attention =
      read_heads(config, key_or_alias(config, "n_head", "num_attention_heads"), 8, width);
  attention.alibi = Alibi::for_heads(attention.heads);
  MlpSpec mlp{4 * width, Activation::GeluTanh};
  const bool norms_residual = config.flag("apply_residual_connection_post_layernorm", false);
  model.layers.resize(config.integer(key_or_alias(config, "n_layer", "num_hidden_layers"), 2, 1, kMaxLayers));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = fmt::format("transformer.h.{}.", i);
    attention.split_by_kv_head(Affine::of(at + "self_attention.query_key_value", {3 * width, width}, true));
    attention.out = Affine::of(at + "self_attention.dense", {width, width}, true);
    mlp.up = Affine::of(at + "mlp.dense_h_to_4h", {mlp.width, width}, true);
    mlp.down = Affine::of(at + "mlp.dense_4h_to_h", {width, mlp.width}, true);
    const auto block = [&](const char* norm, const auto& kind) {
      return BlockSpec{
          .norm_before = model.norm_named(at + norm), .block = kind, .norms_residual = norms_residual};
    };
    model.layers[i] = {block("input_layernorm", attention), block("post_attention_layernorm", mlp)};
  }
  return model;
}

}  // namespace lockstep
