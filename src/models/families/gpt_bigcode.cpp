#include "models/families/config_keys.h"

namespace lockstep {

// GPT-2 with one KV head, and matrices that are stored the usual way round: StarCoder and SantaCoder.
ModelSpec read_gpt_bigcode(const JsonObject& config) {
  if (config.flag("add_cross_attention", false)) config.refuse("add_cross_attention", "false");
  auto [model, attention, mlp] = Gpt2Keys(config, {768, 12, 12, 50257, 1024, true}, false);
  if (config.flag("multi_query", true)) attention.kv_heads = 1;
  if (!config.flag("scale_attn_weights", true)) attention.scale = 1;
  const int64_t width = model.width;
  model.positions = {"transformer.wpe.weight", {model.max_positions, width}};

  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = fmt::format("transformer.h.{}.", i);
    attention.split_by_kv_head(Affine::of(at + "attn.c_attn", {attention.qkv_width(), width}, true));
    attention.out = Affine::of(at + "attn.c_proj", {width, width}, true);
    mlp.up = Affine::of(at + "mlp.c_fc", {mlp.width, width}, true);
    mlp.down = Affine::of(at + "mlp.c_proj", {width, mlp.width}, true);
    model.layers[i] = {BlockSpec{model.norm_named(at + "ln_1"), attention},
                       BlockSpec{model.norm_named(at + "ln_2"), mlp}};
  }
  return model;
}

}  // namespace lockstep
