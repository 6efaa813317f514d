#include "models/families/mamba_keys.h"

namespace lockstep {

void require_silu(const JsonObject& config, const std::string& key) {
  const std::string activation = config.text(key, "silu");
  if (activation != "silu" && activation != "swish") config.refuse(key, "silu");
}

int64_t read_dt_rank(const JsonObject& config, const std::string& key, int64_t width) {
  const int64_t automatic = ceil_div(width, 16);
  return config.has_text(key) && config.text(key) == "auto" ? automatic : config.size(key, automatic);
}

void read_groups(const JsonObject& config, const std::string& key, int64_t fallback, Mamba2Spec& mamba) {
  mamba.groups = config.size(key, fallback);
  if (mamba.heads % mamba.groups != 0) config.refuse(key, fmt::format("a divisor of {} heads", mamba.heads));
}

void read_dt_limits(const JsonObject& config, const std::string& key, Mamba2Spec& mamba) {
  if (!config.has(key)) return;
  const std::vector<double> limits = config.numbers(key);
  if (limits.size() != 2 || limits[0] < 0 || limits[0] > limits[1])
    config.refuse(key, "[least, most], from 0 up");
  mamba.dt_min = static_cast<float>(limits[0]);
  mamba.dt_max = static_cast<float>(limits[1]);
}

MambaSizes read_hybrid_sizes(const JsonObject& config, int64_t width, int64_t default_state_size) {
  require_silu(config, "hidden_act");
  return {.width = width,
          .channels = width * config.integer("mamba_expand", 2, 1, 64),
          .state_size = config.integer("mamba_d_state", default_state_size, 1, kMaxStateSize),
          .taps = config.integer("mamba_d_conv", 4, 1, kMaxConvTaps),
          .projection_bias = config.flag("mamba_proj_bias", false),
          .conv_bias = config.flag("mamba_conv_bias", true)};
}

}  // namespace lockstep
