#include "checkpoint/layouts/original_mamba.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "core/units.h"

namespace lockstep {
namespace {

void require_flag(const JsonObject& config, const std::string& key, bool supported) {
  if (config.flag(key, supported) != supported) config.refuse(key, supported ? "true" : "false");
}

Json mamba1_keys(const JsonObject& mixer, int64_t width, int64_t channels) {
  const int64_t automatic = ceil_div(width, 16);
  const bool is_auto = mixer.has_text("dt_rank") && mixer.text("dt_rank") == "auto";
  return {{"model_type", "mamba"},
          {"intermediate_size", channels},
          {"state_size", mixer.size("d_state", 16)},
          {"time_step_rank", is_auto ? automatic : mixer.size("dt_rank", automatic)}};
}

Json mamba2_keys(const JsonObject& mixer, int64_t channels) {
  if (mixer.size("d_ssm", channels) != channels)
    mixer.refuse("d_ssm", fmt::format("all {} channels", channels));
  require_flag(mixer, "D_has_hdim", false);
  require_flag(mixer, "rmsnorm", true);
  require_flag(mixer, "norm_before_gate", false);
  const int64_t head_dim = mixer.size("headdim", 64);
  if (channels % head_dim != 0) mixer.refuse("headdim", fmt::format("a divisor of {} channels", channels));
  return {{"model_type", "mamba2"},
          {"state_size", mixer.size("d_state", 128)},
          {"head_dim", head_dim},
          {"num_heads", channels / head_dim},
          {"n_groups", mixer.size("ngroups", 1)},
          {"time_step_limit", mixer.json().value("dt_limit", Json())}};
}

}  // namespace

JsonObject translate_original_mamba(const JsonObject& original) {
  require_flag(original, "rms_norm", true);
  if (original.integer("d_intermediate", 0, 0, kMaxDimension) != 0) {
    original.refuse("d_intermediate", "0, since MLP blocks between Mamba layers are not supported");
  }
  if (!original.integers("attn_layer_idx").empty()) {
    original.refuse("attn_layer_idx", "[], since attention layers within Mamba are not supported");
  }
  const JsonObject mixer = original.object("ssm_cfg");
  const std::string layer = mixer.text("layer", "Mamba1");
  if (layer != "Mamba1" && layer != "Mamba2") mixer.refuse("layer", "Mamba1 or Mamba2");

  const int64_t width = original.size("d_model");
  const int64_t expand = mixer.size("expand", 2);
  const int64_t vocab =
      round_up(original.size("vocab_size", 50277), original.size("pad_vocab_size_multiple", 8));
  Json config =
      layer == "Mamba1" ? mamba1_keys(mixer, width, expand * width) : mamba2_keys(mixer, expand * width);
  config["hidden_size"] = width;
  config["num_hidden_layers"] = original.integer("n_layer", 64, 1, kMaxLayers);
  config["vocab_size"] = vocab;
  config["expand"] = expand;
  config["conv_kernel"] = mixer.size("d_conv", 4);
  config["use_bias"] = mixer.flag("bias", false);
  config["use_conv_bias"] = mixer.flag("conv_bias", true);
  config["tie_word_embeddings"] = original.flag("tie_embeddings", true);
  config["bos_token_id"] = config["eos_token_id"] = 0;
  return JsonObject::of(std::move(config), original.origin());
}

}  // namespace lockstep
