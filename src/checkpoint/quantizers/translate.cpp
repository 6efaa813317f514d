#include "checkpoint/quantizers/translate.h"

#include <algorithm>
#include <array>

#include "checkpoint/quantizers/module.h"
#include "core/error.h"

namespace lockstep {
namespace {

std::pair<std::string, std::string> module_and_part(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? std::pair{std::string(), name}
                                  : std::pair{name.substr(0, dot), name.substr(dot + 1)};
}

bool holds_levels(const std::string& part, const Tensor& tensor) {
  return part == "qweight" || part == "weight_packed" || part == "weight_blocks" ||
         (part == "weight" && dynamic_cast<const RawTensor*>(&tensor) != nullptr);
}

// Fixed scales for rounding activations or the cache. Lockstep takes its own from the values at hand.
bool is_calibration(const std::string& part) {
  constexpr std::array kParts = {"input_scale",       "input_zero_point", "input_scale_ub",   "output_scale",
                                 "output_zero_point", "act_scale",        "activation_scale", "kv_scale",
                                 "k_scale",           "v_scale",          "q_scale",          "prob_scale",
                                 "k_zero_point",      "v_zero_point",     "q_zero_point"};
  return std::ranges::count(kParts, part) > 0;
}

// In an MLP without a gate, AWQ divides the activation's output by a vector. Null for any other module.
TensorPtr take_input_divisors(TensorMap& tensors, const std::string& module) {
  const auto [mlp, projection] = module_and_part(module);
  if (projection != "dense_4h_to_h" && projection != "fc_out" && projection != "c_proj") return nullptr;
  for (const char* ending : {".act.scales", ".gelu_impl.scales"}) {
    if (tensors.contains(mlp + ending)) return tensors.extract(mlp + ending).mapped();
  }
  return nullptr;
}

}  // namespace

bool has_quantized_modules(const TensorMap& tensors) {
  return std::ranges::any_of(tensors, [](const auto& entry) {
    return holds_levels(module_and_part(entry.first).second, *entry.second);
  });
}

void translate_quantized_modules(Checkpoint& checkpoint) {
  TensorMap& tensors = checkpoint.tensors;
  std::vector<std::pair<std::string, std::string>> modules;
  for (const auto& [name, tensor] : tensors) {
    const auto [module, part] = module_and_part(name);
    if (!module.empty() && holds_levels(part, *tensor)) modules.emplace_back(module, part);
  }
  const std::optional<QuantScheme> scheme = read_quant_scheme(checkpoint.config);
  if (!scheme) {
    const auto packed =
        std::ranges::find_if(modules, [](const auto& found) { return found.second != "weight"; });
    if (packed == modules.end()) return;
    fail("{} is quantized, but {} has no quantization_config to say how",
         tensors.at(packed->first + "." + packed->second)->origin(), checkpoint.config.origin());
  }
  std::erase_if(tensors,
                [](const auto& entry) { return is_calibration(module_and_part(entry.first).second); });
  for (const auto& [name, part] : modules) {
    if (!tensors.contains(fmt::format("{}.{}", name, part)))
      continue;  // The module has levels under two names.
    QuantizedModule module(tensors, name, part);
    const TensorPtr weight = scheme->packing == Packing::Mxfp4 ? read_mxfp4(module)
                             : scheme->packing == Packing::ByRow
                                 ? read_packed_by_row(module, *scheme, stated_dtype(checkpoint.config))
                                 : read_packed_by_column(module, *scheme, take_input_divisors(tensors, name));
    add_once(tensors, name + ".weight", weight);
    checkpoint.quantization = scheme->name;
  }
}

}  // namespace lockstep
