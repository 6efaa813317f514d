#include "models/families/rotary_keys.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"

namespace lockstep {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Starts from the plain waves, and applies one kind of scaling to them.
class Scaling {
 public:
  Scaling(const JsonObject& config, const JsonObject& parameters, int64_t dims, double base)
      : config_(config),
        parameters_(parameters),
        base_(parameters.positive("rope_theta", base)),
        stated_context_(static_cast<double>(config.size("max_position_embeddings", 2048))),
        context_(stated_context_),
        rotary_(Rotary::plain(RotaryPairs::Halves, dims, base_)) {}

  ScaledRotary result() const {
    return {rotary_, static_cast<int64_t>(std::min(context_, static_cast<double>(kMaxDimension)))};
  }

  void linear() {
    const double by = factor();
    for (double& frequency : rotary_.waves.frequencies) frequency /= by;
    context_ *= by;
  }

  // Waves too long for the original context are stretched, short ones kept, and those between blended.
  void llama3() {
    const double by = parameters_.positive("factor");
    const double low = parameters_.positive("low_freq_factor");
    const double high = parameters_.positive("high_freq_factor");
    if (high <= low) parameters_.refuse("high_freq_factor", "more than low_freq_factor");
    for (double& frequency : rotary_.waves.frequencies) {
      const double turns = original_context() * frequency / kTurn;
      const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
      frequency *= kept + (1 - kept) / by;
    }
  }

  // Likewise, but the blend goes by the pair's number, and the scores are sharpened (Peng et al., 2023).
  void yarn() {
    const double by = factor(stated_context_ / original_context());
    if (base_ <= 1) parameters_.refuse("rope_theta", "more than 1");
    const auto dims = static_cast<double>(rotary_.dims());
    const auto pair_with_turns = [&](double turns) {
      return dims / 2 * std::log(original_context() / (turns * kTurn)) / std::log(base_);
    };
    const double fast = pair_with_turns(unless_zero("beta_fast").value_or(32));
    const double slow = pair_with_turns(unless_zero("beta_slow").value_or(1));
    const bool whole = parameters_.flag("truncate", true);
    const double last_kept = std::max(whole ? std::floor(fast) : fast, 0.0);
    const double first_stretched = std::min(whole ? std::ceil(slow) : slow, dims - 1);
    const double ramp = first_stretched == last_kept ? 1e-3 : first_stretched - last_kept;
    double pair = 0;
    for (double& frequency : rotary_.waves.frequencies) {
      const double stretched = std::clamp((pair++ - last_kept) / ramp, 0.0, 1.0);
      frequency *= 1 - stretched + stretched / by;
    }

    const auto sharpening = [&](double weight) { return 1 + 0.1 * weight * std::log(by); };
    const std::optional<double> over = unless_zero("mscale");
    const std::optional<double> under = unless_zero("mscale_all_dim");
    rotary_.waves.magnitude = parameters_.positive(
        "attention_factor", over && under ? sharpening(*over) / sharpening(*under) : sharpening(1));
    context_ = std::max(context_, by * original_context());
  }

  // Each pair has a divisor of its own for sequences within the original context, and one for longer ones.
  void longrope() {
    const double original = std::max(original_context(), 2.0);
    const double by = std::max(parameters_.positive("factor", stated_context_ / original), 1.0);
    rotary_.waves.magnitude =
        parameters_.positive("attention_factor", std::sqrt(1 + std::log(by) / std::log(original)));
    rotary_.short_length = static_cast<int64_t>(std::min(original, static_cast<double>(kMaxDimension)));
    rotary_.long_waves = divided_by("long_factor");
    rotary_.waves = divided_by("short_factor");
  }

  // transformers raises the base with each token past the stated context, and leaves the cached keys as they
  // were, so its results depend on how a sequence was fed. Here a longer sequence has the base of the
  // longest.
  void dynamic() {
    const double by = factor();
    const auto dims = static_cast<double>(rotary_.dims());
    rotary_.short_length = static_cast<int64_t>(stated_context_);
    rotary_.long_waves = RotaryWaves::of_base(
        rotary_.dims(), base_ * std::pow(by * by - (by - 1), dims / std::max(dims - 2, 1.0)));
    context_ *= by;
  }

 private:
  double factor(std::optional<double> fallback = {}) const {
    const double value = parameters_.positive("factor", fallback);
    if (value < 1) parameters_.refuse("factor", "1 or more");
    return value;
  }

  // Unlike the other settings, this one counts for more at the config's top level than among the parameters.
  double original_context() const {
    const std::string key = "original_max_position_embeddings";
    return config_.positive(key, parameters_.positive(key, stated_context_));
  }

  // For the settings in which 0 stands for absent.
  std::optional<double> unless_zero(const std::string& key) const {
    if (!parameters_.has(key) || parameters_.is_zero(key)) return std::nullopt;
    return parameters_.positive(key);
  }

  RotaryWaves divided_by(const std::string& key) const {
    RotaryWaves waves = rotary_.waves;
    const std::vector<double> divisors = parameters_.numbers(key);
    if (divisors.size() != waves.frequencies.size() ||
        !std::ranges::all_of(divisors, [](double divisor) { return divisor > 0; })) {
      parameters_.refuse(
          key, fmt::format("{} numbers above 0, one for each rotary pair", waves.frequencies.size()));
    }
    for (size_t pair = 0; pair < divisors.size(); ++pair) waves.frequencies[pair] /= divisors[pair];
    return waves;
  }

  const JsonObject& config_;
  const JsonObject& parameters_;
  double base_;
  double stated_context_;
  double context_;
  Rotary rotary_;
};

}  // namespace

JsonObject rotary_parameters(const JsonObject& config) {
  return config.object(config.object("rope_scaling").keys().empty() ? "rope_parameters" : "rope_scaling");
}

const char* rotary_type_key(const JsonObject& parameters) {
  return parameters.has("rope_type") ? "rope_type" : "type";
}

ScaledRotary read_rotary(const JsonObject& config, const JsonObject& parameters, int64_t dims, double base) {
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (parameters.has(layer_type)) parameters.refuse(layer_type, "one set of parameters for all layers");
  }
  for (const char* key : {"short_mscale", "long_mscale", "llama_4_scaling_beta"}) {
    if (parameters.has(key)) parameters.refuse(key, "none, since it is not implemented");
  }
  Scaling scaling(config, parameters, dims, base);
  const std::string type = parameters.text(rotary_type_key(parameters), "default");
  if (type == "linear") {
    scaling.linear();
  } else if (type == "llama3") {
    scaling.llama3();
  } else if (type == "yarn") {
    scaling.yarn();
  } else if (type == "longrope") {
    scaling.longrope();
  } else if (type == "dynamic") {
    scaling.dynamic();
  } else if (type != "default") {
    parameters.refuse(rotary_type_key(parameters), "default, linear, llama3, yarn, longrope or dynamic");
  }
  return scaling.result();
}

ScaledRotary read_whole_rotary(const JsonObject& config, const JsonObject& parameters, int64_t head_dim,
                               double base) {
  if (head_dim % 2 != 0) config.refuse("head_dim", "heads of an even size, for rotary pairs");
  if (config.flag("rope_interleaved", false)) config.refuse("rope_interleaved", "false");
  for (const JsonObject& place : {config, parameters}) {
    if (place.positive("partial_rotary_factor", 1) != 1) place.refuse("partial_rotary_factor", "1");
  }
  return read_rotary(config, parameters, head_dim, base);
}

int64_t rotated_dims(const JsonObject& config, int64_t head_dim, double fraction) {
  const auto rotated = static_cast<int64_t>(static_cast<double>(head_dim) * std::min(fraction, 2.0));
  if (rotated % 2 != 0 || rotated > head_dim) {
    fail(
        "{}: rotary_pct or partial_rotary_factor is {}; expected a share of the head's {} dimensions that is "
        "even",
        config.origin(), fraction, head_dim);
  }
  return rotated;
}

}  // namespace lockstep
