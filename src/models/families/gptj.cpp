#include "models/families/config_keys.h"

namespace lockstep {

ModelSpec read_gptj(const JsonObject& config) {
  auto [model, attention, mlp] = Gpt2Keys(config, {4096, 28, 16, 50400, 2048, false}, true);
  const int64_t rotated = config.integer("rotary_dim", 64, 0, attention.head_dim);
  if (rotated % 2 != 0 || config.has_null("rotary_dim")) config.refuse("rotary_dim", "an even number");
  attention.rotary = Rotary::plain(RotaryPairs::Adjacent, rotated, 10000);

  const int64_t width = model.width;
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string at = fmt::format("transformer.h.{}.", i);
    attention.q = Affine::of(at + "attn.q_proj", {width, width}, false);
    attention.k = Affine::of(at + "attn.k_proj", {width, width}, false);
    attention.v = Affine::of(at + "attn.v_proj", {width, width}, false);
    attention.out = Affine::of(at + "attn.out_proj", {width, width}, false);
    mlp.up = Affine::of(at + "mlp.fc_in", {mlp.width, width}, true);
    mlp.down = Affine::of(at + "mlp.fc_out", {width, mlp.width}, true);
    model.layers[i] = {BlockSpec{model.norm_named(at + "ln_1"), attention}, BlockSpec{.block = mlp}, true};
  }
  return model;
}

// GPT-J with q, k and v in one tensor.
ModelSpec read_codegen(const JsonObject& config) {
  ModelSpec model = read_gptj(config);
  // The fused rows are in one block for each core that trained the model, each ordered q, v, k. No key holds
  // their number: it is 8 in CodeGen2-1B and -3.7B, which alone state a head_dim of 128 or 256.
  const int64_t stated_head_dim = config.size("head_dim", 1);
  const int64_t blocks = stated_head_dim == 128 || stated_head_dim == 256 ? 8 : 4;
  const int64_t width = model.width;
  const int64_t run = width / blocks;
  for (size_t i = 0; i < model.layers.size(); ++i) {
    AttentionSpec& attention = model.layers[i].attention();
    if (attention.heads % blocks != 0) config.refuse("n_head", fmt::format("a multiple of {}", blocks));
    const Affine qvk =
        Affine::of(fmt::format("transformer.h.{}.attn.qkv_proj", i), {3 * width, width}, false);
    attention.q = qvk.part({"q", 0, width, run, 3 * run});
    attention.v = qvk.part({"v", run, width, run, 3 * run});
    attention.k = qvk.part({"k", 2 * run, width, run, 3 * run});
  }
  return model;
}

}  // namespace lockstep
