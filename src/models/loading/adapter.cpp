#include "models/loading/adapter.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/layouts/detect.h"
#include "checkpoint/layouts/hugging_face.h"
#include "checkpoint/layouts/multimodal.h"
#include "checkpoint/layouts/stacked_experts.h"
#include "checkpoint/views.h"
#include "core/error.h"
#include "core/file.h"
#include "core/lines.h"
#include "core/log.h"
#include "text/pattern.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMergeAdvice =
    "Merge the adapter with peft's merge_and_unload(), and run the model that it saves";

void require_plain_lora(const JsonObject& config) {
  const auto refuse = [&](const char* key, const char* expected) {
    config.refuse(key, fmt::format("{}. {}", expected, kMergeAdvice));
  };
  if (config.text("peft_type", "LORA") != "LORA") refuse("peft_type", "LORA");
  if (config.text("task_type", "CAUSAL_LM") != "CAUSAL_LM") config.refuse("task_type", "CAUSAL_LM");
  if (config.flag("use_dora", false)) refuse("use_dora", "false, since Lockstep does not read DoRA");
  for (const char* key :
       {"use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "kasa_config",
        "layer_replication", "target_parameters", "trainable_token_indices"}) {
    if (config.has(key) && config.json().at(key) != false && !config.json().at(key).empty())
      refuse(key, "null or false");
  }
  // With these, peft changes the base's weights each time that it loads the adapter.
  const std::string start = config.has_text("init_lora_weights") ? config.text("init_lora_weights") : "";
  for (const char* name : {"pissa", "olora", "corda", "astra", "loftq", "lora_ga"}) {
    if (start.starts_with(name))
      refuse("init_lora_weights", "one that leaves the base model's weights as they are");
  }
}

// rank_pattern or alpha_pattern. A key is a regex for the end of a module's name, and the first to match
// counts.
class ModulePatterns {
 public:
  ModulePatterns(const JsonObject& config, const std::string& key, double fallback) : fallback_(fallback) {
    const JsonObject patterns = config.object(key);
    if (patterns.keys().empty()) return;
    // JsonObject sorts its keys, so the file is read again for their order.
    const std::string text = read_file(config.origin(), kMaxJsonBytes);
    const OrderedJson file = parse_ordered_json(without_bom(text, config.origin()), config.origin());
    for (const auto& [pattern, value] : file.at(key).items()) add(patterns, pattern);
  }

  double value_for(const std::string& module) const {
    for (const auto& [pattern, value] : values_) {
      if (pattern.find(module + "\n")) return value;
    }
    return fallback_;
  }

 private:
  // The line's end is part of the match, which therefore cannot be empty.
  void add(const JsonObject& patterns, const std::string& key) {
    const double value = patterns.positive(key);
    try {
      values_.emplace_back(text::Pattern::regex(R"(\A(.*\.)?()" + key + R"()\n)"), value);
    } catch (const Error& error) {
      fail("{}: the key {} is no regex: {}", patterns.origin(), excerpt(key), error.what());
    }
  }

  std::vector<std::pair<text::Pattern, double>> values_;
  double fallback_;
};

// Takes the ending off, if the name has it.
bool strip_ending(std::string& name, std::string_view ending) {
  if (!name.ends_with(ending)) return false;
  name.resize(name.size() - ending.size());
  return true;
}

class AdapterReader {
 public:
  AdapterReader(Adapter& adapter, const std::string& model_type)
      : adapter_(adapter),
        model_type_(model_type),
        ranks_(adapter.config, "rank_pattern", static_cast<double>(adapter.config.size("r", 8))),
        alphas_(adapter.config, "alpha_pattern", adapter.config.positive("lora_alpha", 8)) {
    constexpr std::string_view kWrapper = "base_model.model.";
    for (const auto& [name, tensor] : read_weight_file(adapter.files.back()))
      tensors_[name.starts_with(kWrapper) ? name.substr(kWrapper.size()) : name] = tensor;
  }

  void read() {
    for (const auto& [name, tensor] : TensorMap(tensors_)) {
      std::string module = name;
      if (strip_ending(module, ".lora_A.weight")) read_update(module, false);
      if (strip_ending(module, ".lora_embedding_A")) read_update(module, true);
    }
    for (const auto& [name, tensor] : tensors_) read_replacement(name, tensor);
  }

 private:
  TensorPtr take(const std::string& name) {
    if (!tensors_.contains(name)) fail("{} has no tensor {}", adapter_.files.back().string(), excerpt(name));
    return tensors_.extract(name).mapped();
  }

  // Unset for a part of the model that Lockstep does not run, such as a vision tower.
  std::optional<std::string> name_in_model(const std::string& name) const {
    if (model_type_ == "gpt_neox" && name == "lm_head.weight") return "embed_out.weight";
    return text_name_of(publishers_name_of(name, model_type_));
  }

  void read_update(const std::string& module, bool of_embedding) {
    const TensorPtr a = take(module + (of_embedding ? ".lora_embedding_A" : ".lora_A.weight"));
    const TensorPtr b = take(module + (of_embedding ? ".lora_embedding_B" : ".lora_B.weight"));
    const TensorPtr bias =
        tensors_.contains(module + ".lora_B.bias") ? take(module + ".lora_B.bias") : nullptr;
    const std::optional<std::string> weight = name_in_model(module + ".weight");
    if (!weight) return;
    const double rank = ranks_.value_for(module);
    if (static_cast<double>(a->rows()) != rank)
      fail("{} has rank {}; {} gives it {}", a->origin(), a->rows(), adapter_.config.origin(), rank);
    a->expect_shape({a->rows(), a->cols()});
    b->expect_shape({b->rows(), a->rows()});
    const auto factor = static_cast<float>(
        alphas_.value_for(module) / (adapter_.config.flag("use_rslora", false) ? std::sqrt(rank) : rank));
    adapter_.updates[*weight] =
        of_embedding ? LowRankUpdate{transposed(a), transposed(b), factor} : LowRankUpdate{b, a, factor};
    if (!bias) return;
    // A vector is a matrix of one column, so this is an update of rank 1.
    const float one = 1;
    bias->expect_shape({b->rows()});
    const TensorPtr unit = stored_tensor({bias->origin(), {1, 1}},
                                         memory_bytes({reinterpret_cast<const char*>(&one), sizeof one}), 0);
    adapter_.updates[name_in_model(module + ".bias").value()] = {bias, unit, factor};
  }

  // From modules_to_save, trained biases, or the copy of an embedding that peft saves beside its update.
  void read_replacement(const std::string& name, const TensorPtr& tensor) {
    std::string module = name.substr(0, name.rfind('.'));
    const std::string part = name.substr(module.size());
    // With a saved module, peft may also write the one that it replaces, and a second copy.
    if (module.ends_with(".original_module")) return;
    strip_ending(module, ".modules_to_save");
    strip_ending(module, ".base_layer");
    const std::vector<std::string> copied = adapter_.config.texts("modules_to_save");
    const bool is_copy =
        std::ranges::any_of(copied, [&](const std::string& ending) { return module.ends_with(ending); });
    if (const std::optional<std::string> target = name_in_model(module + part))
      adapter_.replacements[*target] = {tensor, !is_copy};
  }

  Adapter& adapter_;
  const std::string& model_type_;
  ModulePatterns ranks_;
  ModulePatterns alphas_;
  TensorMap tensors_;  // Those not yet placed, by peft's names for the model's modules.
};

fs::path resolve_base(const fs::path& adapter, Fetch what) {
  const JsonObject config = JsonObject::read(adapter / kAdapterConfig);
  const std::string advice = fmt::format("Name the base with --model, and give --lora {}", adapter.string());
  const std::string base = config.text("base_model_name_or_path", "");
  if (base.empty()) fail("{} names no base model. {}", config.origin(), advice);
  log::info("{} is an adapter for {}", adapter.string(), printable(base));
  try {
    return resolve_model(base, what, fs::is_directory(base) ? "" : config.text("revision", ""));
  } catch (const Error& error) {
    fail("{} names the base model {}, but {}. {}", config.origin(), excerpt(base), printable(error.what()),
         advice);
  }
}

}  // namespace

Adapter open_adapter(const fs::path& folder, const std::string& model_type) {
  if (!fs::exists(folder / kAdapterConfig))
    fail("{} holds no adapter: it has no {}", folder.string(), kAdapterConfig);
  Adapter adapter{JsonObject::read(folder / kAdapterConfig), folder, {folder / kAdapterConfig}};
  require_plain_lora(adapter.config);
  const bool pickled =
      !fs::exists(folder / "adapter_model.safetensors") && fs::exists(folder / "adapter_model.bin");
  adapter.files.push_back(folder / (pickled ? "adapter_model.bin" : "adapter_model.safetensors"));
  AdapterReader(adapter, model_type).read();
  if (adapter.updates.empty() && adapter.replacements.empty())
    fail("{} holds no tensor of the text model, so the adapter would change nothing",
         adapter.files.back().string());
  return adapter;
}

ModelFolders resolve_model_and_adapter(const std::string& model, const std::string& revision,
                                       const std::string& lora, Fetch what) {
  const fs::path folder = resolve_model(model, what, revision);
  const bool has_adapter = fs::exists(folder / kAdapterConfig);
  if (has_adapter && !holds_weights(folder) && rank_folders(folder).empty()) {
    if (!lora.empty())
      fail_usage("--model {} is an adapter, and --lora names a second; only one can be merged", model);
    return {resolve_base(folder, what), folder};
  }
  if (has_adapter && lora.empty()) {
    log::warn(
        "{0} holds an adapter beside whole weights. Only those are run; if they do not include it, add "
        "--lora {0}",
        folder.string());
  }
  return {folder, lora.empty() ? fs::path() : resolve_model(lora, Fetch::Adapter)};
}

}  // namespace lockstep
