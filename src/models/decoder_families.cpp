// Each family's config keys and tensor names. Defaults are those of transformers.

#include <algorithm>
#include <limits>

#include "core/error.h"
#include "models/decoder.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxHeads = 4096;
constexpr int64_t kMaxHeadDim = 4096;

Activation read_activation(const JsonObject& config, const std::string& key, const std::string& fallback) {
  const std::string name = config.text(key, fallback);
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return Activation::GeluTanh;
  if (name == "gelu") return Activation::GeluErf;
  if (name == "relu") return Activation::Relu;
  if (name == "silu" || name == "swish") return Activation::Silu;
  config.refuse(key, "gelu, gelu_new, gelu_fast, gelu_pytorch_tanh, relu or silu");
}

void set_heads(DecoderConfig& decoder, const JsonObject& config, const std::string& key, int64_t fallback) {
  decoder.heads = decoder.kv_heads = config.integer(key, fallback, 1, kMaxHeads);
  decoder.head_dim = decoder.stream.width / decoder.heads;
  if (decoder.stream.width % decoder.heads != 0 || decoder.head_dim > kMaxHeadDim) {
    config.refuse(key, fmt::format("a divisor of the width, {}, that leaves heads of at most {}",
                                   decoder.stream.width, kMaxHeadDim));
  }
}

void set_context(DecoderConfig& decoder, const JsonObject& config) {
  const double stated = static_cast<double>(config.size("max_position_embeddings", 2048));
  decoder.max_positions = static_cast<int64_t>(
      std::min(stated * decoder.rotary.context_factor, static_cast<double>(kMaxDimension)));
}

// transformers applies these keys to the attention of every family, in its masks and its cache.
void require_full_causal_attention(const JsonObject& config, int64_t context) {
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
                              "it is not implemented",
                              context));
  };
  if (config.flag("use_sliding_window", true)) require_whole_context("sliding_window");
  require_whole_context("attention_chunk_size");
}

Architecture checked_architecture(const JsonObject& config, const DecoderConfig& decoder) {
  require_full_causal_attention(config, decoder.max_positions);
  return decoder_architecture(decoder);
}

struct Gpt2Defaults {
  int64_t width;
  int64_t layers;
  int64_t heads;
  int64_t vocab;
  int64_t positions;
  bool tied_head;
};

// GPT-J and CodeGen took GPT-2's keys. Four of them also go by the names that later families use.
DecoderConfig read_gpt2_keys(const JsonObject& config, const Gpt2Defaults& defaults, bool head_has_bias) {
  const auto key = [&](const char* own, const char* alias) { return config.has(alias) ? alias : own; };
  const int64_t width = config.size(key("n_embd", "hidden_size"), defaults.width);
  const int64_t vocab = config.size("vocab_size", defaults.vocab);
  // Apart from the rest, since g++ 12 destroys deeply nested initialisers twice if a later one throws.
  const StreamConfig stream{.width = width,
                            .vocab = vocab,
                            .epsilon = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5)),
                            .tied_head = config.flag("tie_word_embeddings", defaults.tied_head),
                            .embedding = {"transformer.wte.weight", {vocab, width}},
                            .final_norm = Affine::of("transformer.ln_f", {width}, true),
                            .head = Affine::of("lm_head", {vocab, width}, head_has_bias)};
  DecoderConfig decoder{
      .stream = stream,
      .mlp_width = config.size("n_inner", 4 * width),
      .max_positions = config.size(key("n_positions", "max_position_embeddings"), defaults.positions),
      .activation = read_activation(config, "activation_function", "gelu_new")};
  set_heads(decoder, config, key("n_head", "num_attention_heads"), defaults.heads);
  decoder.layers.resize(config.integer(key("n_layer", "num_hidden_layers"), defaults.layers, 1, kMaxLayers));
  return decoder;
}

DecoderConfig read_gptj_keys(const JsonObject& config) {
  DecoderConfig decoder = read_gpt2_keys(config, {4096, 28, 16, 50400, 2048, false}, true);
  decoder.blocks = Blocks::ParallelOneNorm;
  const int64_t lanes = config.integer("rotary_dim", 64, 0, decoder.head_dim);
  if (lanes % 2 != 0 || config.has_null("rotary_dim")) config.refuse("rotary_dim", "an even number");
  decoder.rotary = Rotary::plain(RotaryPairs::Adjacent, lanes, 10000);

  const int64_t width = decoder.stream.width;
  for (size_t i = 0; i < decoder.layers.size(); ++i) {
    const std::string at = fmt::format("transformer.h.{}.", i);
    decoder.layers[i] = {.norm = Affine::of(at + "ln_1", {width}, true),
                         .q = Affine::of(at + "attn.q_proj", {width, width}, false),
                         .k = Affine::of(at + "attn.k_proj", {width, width}, false),
                         .v = Affine::of(at + "attn.v_proj", {width, width}, false),
                         .attention_out = Affine::of(at + "attn.out_proj", {width, width}, false),
                         .up = Affine::of(at + "mlp.fc_in", {decoder.mlp_width, width}, true),
                         .down = Affine::of(at + "mlp.fc_out", {width, decoder.mlp_width}, true)};
  }
  return decoder;
}

}  // namespace

Architecture read_gptj(const JsonObject& config) {
  return checked_architecture(config, read_gptj_keys(config));
}

Architecture read_codegen(const JsonObject& config) {
  DecoderConfig decoder = read_gptj_keys(config);
  // The fused rows are in one block for each core that trained the model, each ordered q, v, k. No key holds
  // their number: it is 8 in CodeGen2-1B and -3.7B, which alone state a head_dim of 128 or 256.
  const int64_t stated_head_dim = config.size("head_dim", 1);
  const int64_t blocks = stated_head_dim == 128 || stated_head_dim == 256 ? 8 : 4;
  if (decoder.heads % blocks != 0) config.refuse("n_head", fmt::format("a multiple of {}", blocks));
  const int64_t width = decoder.stream.width;
  const int64_t run = width / blocks;
  for (size_t i = 0; i < decoder.layers.size(); ++i) {
    const Affine qvk =
        Affine::of(fmt::format("transformer.h.{}.attn.qkv_proj", i), {3 * width, width}, false);
    decoder.layers[i].q = qvk.part({"q", 0, width, run, 3 * run});
    decoder.layers[i].v = qvk.part({"v", run, width, run, 3 * run});
    decoder.layers[i].k = qvk.part({"k", 2 * run, width, run, 3 * run});
  }
  return checked_architecture(config, decoder);
}

Architecture read_gpt2(const JsonObject& config) {
  if (config.flag("add_cross_attention", false)) config.refuse("add_cross_attention", "false");
  DecoderConfig decoder = read_gpt2_keys(config, {768, 12, 12, 50257, 1024, true}, false);
  decoder.scale_by_head_dim = config.flag("scale_attn_weights", true);
  decoder.scale_by_layer = config.flag("scale_attn_by_inverse_layer_idx", false);
  const int64_t width = decoder.stream.width;
  decoder.stream.positions = {"transformer.wpe.weight", {decoder.max_positions, width}};
  decoder.stream.head_has_outliers = true;

  for (size_t i = 0; i < decoder.layers.size(); ++i) {
    const std::string at = fmt::format("transformer.h.{}.", i);
    const auto conv1d = [&](const char* name, int64_t outputs, int64_t inputs) {
      return Affine::of(at + name, {outputs, inputs}, true).stored_transposed();
    };
    const Affine qkv = conv1d("attn.c_attn", 3 * width, width);
    decoder.layers[i] = {.norm = Affine::of(at + "ln_1", {width}, true),
                         .q = qkv.part("q", 0, width),
                         .k = qkv.part("k", width, width),
                         .v = qkv.part("v", 2 * width, width),
                         .attention_out = conv1d("attn.c_proj", width, width),
                         .mlp_norm = Affine::of(at + "ln_2", {width}, true),
                         .up = conv1d("mlp.c_fc", decoder.mlp_width, width),
                         .down = conv1d("mlp.c_proj", width, decoder.mlp_width)};
  }
  return checked_architecture(config, decoder);
}

Architecture read_gpt_neox(const JsonObject& config) {
  const int64_t width = config.size("hidden_size", 6144);
  const int64_t vocab = config.size("vocab_size", 50432);
  const StreamConfig stream{.width = width,
                            .vocab = vocab,
                            .epsilon = static_cast<float>(config.positive("layer_norm_eps", 1e-5)),
                            .tied_head = config.flag("tie_word_embeddings", false),
                            .embedding = {"gpt_neox.embed_in.weight", {vocab, width}},
                            .final_norm = Affine::of("gpt_neox.final_layer_norm", {width}, true),
                            .head = Affine::of("embed_out", {vocab, width}, false)};
  DecoderConfig decoder{
      .stream = stream,
      .mlp_width = config.size("intermediate_size", 24576),
      .blocks = config.flag("use_parallel_residual", true) ? Blocks::Parallel : Blocks::Sequential,
      .activation = read_activation(config, "hidden_act", "gelu")};
  set_heads(decoder, config, "num_attention_heads", 64);

  const int64_t head_dim = decoder.head_dim;
  if (config.size("head_dim", head_dim) != head_dim) {
    config.refuse("head_dim", fmt::format("{}, the width over the heads", head_dim));
  }
  const double fraction = rotary_parameters(config).positive(
      "partial_rotary_factor", config.positive("rotary_pct", config.positive("partial_rotary_factor", 0.25)));
  const auto lanes = static_cast<int64_t>(static_cast<double>(head_dim) * std::min(fraction, 2.0));
  if (lanes % 2 != 0 || lanes > head_dim) {
    fail(
        "{}: rotary_pct or partial_rotary_factor is {}; expected a share of the head's {} lanes that is even",
        config.origin(), fraction, head_dim);
  }
  decoder.rotary =
      Rotary::scaled(config, lanes, config.positive("rotary_emb_base", config.positive("rope_theta", 1e4)));
  set_context(decoder, config);

  const bool biased = config.flag("attention_bias", true);
  decoder.layers.resize(config.integer("num_hidden_layers", 44, 1, kMaxLayers));
  for (size_t i = 0; i < decoder.layers.size(); ++i) {
    const std::string at = fmt::format("gpt_neox.layers.{}.", i);
    const Affine by_head = Affine::of(at + "attention.query_key_value", {3 * width, width}, biased);
    decoder.layers[i] = {.norm = Affine::of(at + "input_layernorm", {width}, true),
                         .q = by_head.part({"q", 0, width, head_dim, 3 * head_dim}),
                         .k = by_head.part({"k", head_dim, width, head_dim, 3 * head_dim}),
                         .v = by_head.part({"v", 2 * head_dim, width, head_dim, 3 * head_dim}),
                         .attention_out = Affine::of(at + "attention.dense", {width, width}, biased),
                         .mlp_norm = Affine::of(at + "post_attention_layernorm", {width}, true),
                         .up = Affine::of(at + "mlp.dense_h_to_4h", {decoder.mlp_width, width}, true),
                         .down = Affine::of(at + "mlp.dense_4h_to_h", {width, decoder.mlp_width}, true)};
  }
  return checked_architecture(config, decoder);
}

Architecture read_llama(const JsonObject& config) {
  const int64_t width = config.size("hidden_size", 4096);
  const int64_t vocab = config.size("vocab_size", 32000);
  const int64_t heads = config.integer("num_attention_heads", 32, 1, kMaxHeads);
  const StreamConfig stream{.width = width,
                            .vocab = vocab,
                            .norm = NormKind::Rms,
                            .epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6)),
                            .tied_head = config.flag("tie_word_embeddings", false),
                            .embedding = {"model.embed_tokens.weight", {vocab, width}},
                            .final_norm = Affine::of("model.norm", {width}, false),
                            .head = Affine::of("lm_head", {vocab, width}, false)};
  DecoderConfig decoder{.stream = stream,
                        .heads = heads,
                        .kv_heads = config.size("num_key_value_heads", heads),
                        .head_dim = config.integer("head_dim", width / heads, 2, kMaxHeadDim),
                        .mlp_width = config.size("intermediate_size", 11008),
                        .activation = Activation::SiluGate};
  const int64_t q_width = heads * decoder.head_dim;
  const int64_t kv_width = decoder.kv_heads * decoder.head_dim;

  if (heads % decoder.kv_heads != 0)
    config.refuse("num_key_value_heads", fmt::format("a divisor of {}", heads));
  if (decoder.head_dim % 2 != 0) config.refuse("head_dim", "an even size, for rotary pairs");
  if (read_activation(config, "hidden_act", "silu") != Activation::Silu) config.refuse("hidden_act", "silu");
  if (config.flag("rope_interleaved", false)) config.refuse("rope_interleaved", "false");
  for (const JsonObject& place : {config, rotary_parameters(config)}) {
    if (place.positive("partial_rotary_factor", 1) != 1) place.refuse("partial_rotary_factor", "1");
  }
  decoder.rotary = Rotary::scaled(config, decoder.head_dim, config.positive("rope_theta", 1e4));
  set_context(decoder, config);

  const bool attention_bias = config.flag("attention_bias", false);
  const bool mlp_bias = config.flag("mlp_bias", false);
  decoder.layers.resize(config.integer("num_hidden_layers", 32, 1, kMaxLayers));
  for (size_t i = 0; i < decoder.layers.size(); ++i) {
    const std::string at = fmt::format("model.layers.{}.", i);
    decoder.layers[i] = {
        .norm = Affine::of(at + "input_layernorm", {width}, false),
        .q = Affine::of(at + "self_attn.q_proj", {q_width, width}, attention_bias),
        .k = Affine::of(at + "self_attn.k_proj", {kv_width, width}, attention_bias),
        .v = Affine::of(at + "self_attn.v_proj", {kv_width, width}, attention_bias),
        .attention_out = Affine::of(at + "self_attn.o_proj", {width, q_width}, attention_bias),
        .mlp_norm = Affine::of(at + "post_attention_layernorm", {width}, false),
        .gate = Affine::of(at + "mlp.gate_proj", {decoder.mlp_width, width}, mlp_bias),
        .up = Affine::of(at + "mlp.up_proj", {decoder.mlp_width, width}, mlp_bias),
        .down = Affine::of(at + "mlp.down_proj", {width, decoder.mlp_width}, mlp_bias)};
  }
  return checked_architecture(config, decoder);
}

}  // namespace lockstep
