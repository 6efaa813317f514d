#include "models/families/config_keys.h"

namespace lockstep {

ModelSpec read_gpt2(const JsonObject& config) {
  if (config.flag("add_cross_attention", false)) config.refuse("add_cross_attention", "false");
  auto [model, attention, mlp] = Gpt2Keys(config, {768, 12, 12, 50257, 1024, true}, false);
  const float scale = config.flag("scale_attn_weights", true) ? attention.scale : 1;
  const bool scale_by_layer = config.flag("scale_attn_by_inverse_layer_idx", false);
  const int64_t width = model.width;
  model.positions = {"transformer.wpe.weight", {model.max_positions, width}};
  model.head_has_outliers = true;

  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = fmt::format("transformer.h.{}.", i);
    const auto conv1d = [&](const char* name, int64_t outputs, int64_t inputs) {
      return Affine::of(at + name, {outputs, inputs}, true).stored_transposed();
    };
    attention.scale = scale_by_layer ? scale / static_cast<float>(i + 1) : scale;
    attention.split_in_order(conv1d("attn.c_attn", 3 * width, width));
    attention.out = conv1d("attn.c_proj", width, width);
    mlp.up = conv1d("mlp.c_fc", mlp.width, width);
    mlp.down = conv1d("mlp.c_proj", width, mlp.width);
    model.layers[i] = {BlockSpec{model.norm_named(at + "ln_1"), attention},
                       BlockSpec{model.norm_named(at + "ln_2"), mlp}};
  }
  return model;
}

}  // namespace lockstep
