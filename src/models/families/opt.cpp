#include "models/families/config_keys.h"

namespace lockstep {
namespace {

constexpr int64_t kUnusedPositions = 2;  // At the start of the table.

// OPT-350m norms each block's sum, not its input. So each norm moves on by one block, and the last ends the
// model.
void norm_after_each_sum(ModelSpec& model) {
  Affine previous;
  for (LayerSpec& layer : model.layers) {
    for (BlockSpec* block : {&layer.mixer.value(), &layer.feed_forward.value()}) {
      std::swap(previous, block->norm_before);
      block->norms_residual = true;
    }
  }
  model.final_norm = previous;
}

}  // namespace

ModelSpec read_opt(const JsonObject& config) {
  if (!config.flag("layer_norm_elementwise_affine", true))
    config.refuse("layer_norm_elementwise_affine", "true");
  ModelSpec model{.epsilon = 1e-5F};
  const int64_t width = model.width = config.size("hidden_size", 768);
  model.vocab = config.size("vocab_size", 50272);
  const int64_t positions = model.max_positions = config.size("max_position_embeddings", 2048);
  model.tied_head = config.flag("tie_word_embeddings", true);
  model.name_ends("model.decoder.embed_tokens", "model.decoder.final_layer_norm", "lm_head");
  model.positions = {.tensor = "model.decoder.embed_positions.weight",
                     .shape = {kUnusedPositions + positions, width},
                     .part = {"used", kUnusedPositions, positions, positions, positions}};
  if (const int64_t narrow = config.size("word_embed_proj_dim", width); narrow != width) {
    model.embedding.shape = model.head.weight.shape = {model.vocab, narrow};
    model.project_in = {"model.decoder.project_in.weight", {width, narrow}};
    model.project_out = {"model.decoder.project_out.weight", {narrow, width}};
  }

  AttentionSpec attention = read_heads(config, "num_attention_heads", 12, width);
  MlpSpec mlp{config.size("ffn_dim", 3072), read_activation(config, "activation_function", "relu")};
  const bool biased = config.flag("enable_bias", true);
  model.layers.resize(config.integer("num_hidden_layers", 12, 1, kMaxLayers));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = fmt::format("model.decoder.layers.{}.", i);
    attention.q = Affine::of(at + "self_attn.q_proj", {width, width}, biased);
    attention.k = Affine::of(at + "self_attn.k_proj", {width, width}, biased);
    attention.v = Affine::of(at + "self_attn.v_proj", {width, width}, biased);
    attention.out = Affine::of(at + "self_attn.out_proj", {width, width}, biased);
    mlp.up = Affine::of(at + "fc1", {mlp.width, width}, biased);
    mlp.down = Affine::of(at + "fc2", {width, mlp.width}, biased);
    model.layers[i] = {BlockSpec{model.norm_named(at + "self_attn_layer_norm"), attention},
                       BlockSpec{model.norm_named(at + "final_layer_norm"), mlp}};
  }
  if (config.flag("_remove_final_layer_norm", false)) model.final_norm = {};
  if (!config.flag("do_layer_norm_before", true)) norm_after_each_sum(model);
  return model;
}

}  // namespace lockstep
