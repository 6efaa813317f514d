#include "models/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep {
namespace {

// Waves too long for the original context are stretched, short ones kept, and those between blended.
void scale_as_llama3(const JsonObject& config, const JsonObject& parameters,
                     std::vector<double>& frequencies) {
  const double factor = parameters.positive("factor");
  const double low = parameters.positive("low_freq_factor");
  const double high = parameters.positive("high_freq_factor");
  if (high <= low) parameters.refuse("high_freq_factor", "more than low_freq_factor");
  // Unlike the other settings, this one counts for more at the config's top level than among the parameters.
  const std::string key = "original_max_position_embeddings";
  const double context =
      config.positive(key, parameters.positive(key, config.positive("max_position_embeddings", 2048)));
  for (double& frequency : frequencies) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    frequency *= kept + (1 - kept) / factor;
  }
}

}  // namespace

JsonObject rotary_parameters(const JsonObject& config) {
  return config.object(config.object("rope_scaling").keys().empty() ? "rope_parameters" : "rope_scaling");
}

Rotary Rotary::plain(RotaryPairs pairs, int64_t dims, double base) {
  Rotary rotary{pairs};
  for (int64_t dim = 0; dim < dims; dim += 2) {
    rotary.frequencies.push_back(std::pow(base, -static_cast<double>(dim) / static_cast<double>(dims)));
  }
  return rotary;
}

Rotary Rotary::scaled(const JsonObject& config, int64_t dims, double base) {
  const JsonObject parameters = rotary_parameters(config);
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (parameters.has(layer_type)) parameters.refuse(layer_type, "one set of parameters for all layers");
  }
  Rotary rotary = plain(RotaryPairs::Halves, dims, parameters.positive("rope_theta", base));
  const std::string key = parameters.has("rope_type") ? "rope_type" : "type";
  const std::string type = parameters.text(key, "default");
  if (type == "linear") {
    rotary.context_factor = parameters.positive("factor");
    if (rotary.context_factor < 1) parameters.refuse("factor", "1 or more");
    for (double& frequency : rotary.frequencies) frequency /= rotary.context_factor;
  } else if (type == "llama3") {
    scale_as_llama3(config, parameters, rotary.frequencies);
  } else if (type != "default") {
    parameters.refuse(key, "default, linear or llama3");
  }
  return rotary;
}

std::vector<float> Rotary::table(int64_t positions) const {
  std::vector<float> table;
  table.reserve(positions * dims());
  for (int64_t position = 0; position < positions; ++position) {
    for (const double frequency : frequencies) {
      const double angle = static_cast<double>(position) * frequency;
      table.push_back(static_cast<float>(std::cos(angle)));
      table.push_back(static_cast<float>(std::sin(angle)));
    }
  }
  return table;
}

}  // namespace lockstep
