// A family that only the tests know. No two of its layers are alike, and between them they use all that a
// LayerSpec can say but parallel blocks, which GPT-J and GPT-NeoX cover. scripts/make_hybrid_fixture.py
// builds the same model from transformers' modules.
#include "models/families/config_keys.h"

namespace lockstep {
namespace {

constexpr int64_t kWidth = 24;

AttentionSpec attention(const std::string& at, int64_t heads, int64_t kv_heads, int64_t head_dim,
                        double rotary_base) {
  AttentionSpec spec = AttentionSpec::sized(heads, kv_heads, head_dim);
  spec.rotary = Rotary::plain(RotaryPairs::Halves, head_dim, rotary_base);
  spec.q = Affine::of(at + "q_proj", {heads * head_dim, kWidth}, false);
  spec.k = Affine::of(at + "k_proj", {kv_heads * head_dim, kWidth}, false);
  spec.v = Affine::of(at + "v_proj", {kv_heads * head_dim, kWidth}, false);
  spec.out = Affine::of(at + "o_proj", {kWidth, heads * head_dim}, false);
  return spec;
}

MlpSpec mlp(const std::string& at, int64_t width) {
  return {width, Activation::SiluGate, Affine::of(at + "gate_proj", {width, kWidth}, true),
          Affine::of(at + "up_proj", {width, kWidth}, true),
          Affine::of(at + "down_proj", {kWidth, width}, true)};
}

MambaSizes mamba_sizes(const std::string& at) { return {at, kWidth, 2 * kWidth, 8, 4, true, true}; }

ModelSpec read_hybrid(const JsonObject& /*config*/) {
  ModelSpec model{
      .width = kWidth, .vocab = 101, .max_positions = 1024, .norm = NormKind::Rms, .epsilon = 1e-5F};
  model.name_ends("embedding", "norm", "head");
  const auto at = [](int block) { return fmt::format("blocks.{}.inner.", block); };
  const auto block = [&](int number, const auto& kind, bool norm_after = false, float multiplier = 1) {
    const std::string name = fmt::format("blocks.{}.", number);
    return BlockSpec{model.norm_named(name + "before"), kind,
                     norm_after ? model.norm_named(name + "after") : Affine(), multiplier};
  };
  model.layers = {
      {block(0, attention(at(0), 4, 2, 8, 1e4)), block(1, mlp(at(1), 40))},
      // On several ranks, Mamba-2's one group defers its norm.
      {block(2, Mamba2Spec{mamba_sizes(at(2)), 4, 1}, false, 0.5F), block(3, mlp(at(3), 40), false, 0.5F)},
      {block(4, MambaSpec{mamba_sizes(at(4)), 3})},
      {block(5, attention(at(5), 4, 4, 16, 50), true), block(6, mlp(at(6), 22), true, 0.75F)},
      {std::nullopt, block(7, mlp(at(7), 40))},
      {block(8, Mamba2Spec{mamba_sizes(at(8)), 8, 1}, true)},
  };
  return model;
}

[[maybe_unused]] const Family& kAdded = families().emplace_back(Family{"test_hybrid", read_hybrid, 0, 0});

}  // namespace
}  // namespace lockstep
