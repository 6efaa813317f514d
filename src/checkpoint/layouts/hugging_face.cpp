#include "checkpoint/layouts/hugging_face.h"

#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/folder.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/formats/torch_file.h"
#include "checkpoint/layouts/multimodal.h"
#include "checkpoint/layouts/original_mamba.h"
#include "checkpoint/layouts/stacked_experts.h"
#include "checkpoint/quantizers/translate.h"
#include "core/error.h"
#include "core/file.h"
#include "core/lines.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Generation ends at the tokens that generation_config.json names, where it names any.
JsonObject with_generation_tokens(JsonObject config, const fs::path& path) {
  if (!fs::exists(fs::symlink_status(path))) return config;
  require_file(path);
  if (trim(read_file(path, kMaxJsonBytes), " \t\r\n").empty()) return config;
  const JsonObject generation = JsonObject::read(path);
  for (const std::string key : {"bos_token_id", "eos_token_id"}) {
    if (!generation.integers(key).empty()) config = config.with(key, generation.json().at(key));
  }
  return config;
}

// Early releases of the quantizers wrote their settings only to a file of their own, as NVIDIA's still may.
// Such a file may also be left over beside unquantized weights.
JsonObject with_quantizers_file(const Checkpoint& checkpoint) {
  const JsonObject& config = checkpoint.config;
  if (config.object("quantization_config").has("quant_method") || !has_quantized_modules(checkpoint.tensors))
    return config;
  for (const auto& [name, method] : {std::pair{"quantize_config.json", "gptq"},
                                     {"quant_config.json", "awq"},
                                     {"hf_quant_config.json", "modelopt"}}) {
    if (!fs::exists(checkpoint.folder / name)) continue;
    JsonObject settings = JsonObject::read(checkpoint.folder / name);
    if (settings.has("quantization")) settings = settings.object("quantization");
    return config.with("quantization_config",
                       settings.with("quant_method", settings.text("quant_method", method)).json());
  }
  return config;
}

// What AutoGPTQ calls its file unless told otherwise, such as gptq_model-4bit-128g.safetensors.
std::optional<fs::path> find_auto_gptq_weights(const fs::path& folder) {
  if (!fs::exists(folder / "quantize_config.json")) return std::nullopt;
  std::vector<std::string> names = names_in(folder);
  std::erase_if(names, [](const std::string& name) {
    return !name.starts_with("gptq_model-") || !(name.ends_with("g.safetensors") || name.ends_with("g.bin"));
  });
  return names.size() == 1 ? std::optional(folder / names.front()) : std::nullopt;
}

// A tensor may be in several files, as when a stale one is left from an earlier save. The copy in the file
// that the index names wins. Without such a copy, the tensor must be in only one file.
TensorMap read_tensors(const fs::path& weights, const std::vector<fs::path>& files) {
  if (weights.extension() != ".json") return read_weight_file(weights);
  const JsonObject places = JsonObject::read(weights, kMaxListingBytes).object("weight_map");
  TensorMap tensors;
  std::multimap<std::string, TensorPtr> misplaced;
  for (const fs::path& path : files) {
    for (const auto& [name, tensor] : read_weight_file(path)) {
      if (places.has(name) && path.filename() == places.text(name)) {
        tensors.emplace(name, tensor);
      } else {
        misplaced.emplace(name, tensor);
      }
    }
  }
  std::erase_if(misplaced, [&](const auto& entry) { return tensors.contains(entry.first); });
  for (const auto& [name, tensor] : misplaced) add_once(tensors, name, tensor);
  return tensors;
}

void rename_tensor(TensorMap& tensors, const std::string& from, const std::string& to) {
  if (tensors.contains(from)) add_once(tensors, to, tensors.extract(from).mapped());
}

}  // namespace

TensorMap read_weight_file(const fs::path& path) {
  const BytesPtr file = file_bytes(path);
  if (file->head(100).starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder", path.string());
  }
  return (path.extension() == ".safetensors" ? read_safetensors : read_torch_file)(file, path.string());
}

std::optional<fs::path> find_hugging_face_weights(const fs::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                           "pytorch_model.bin.index.json"}) {
    if (fs::exists(folder / name)) return folder / name;
  }
  return find_auto_gptq_weights(folder);
}

std::vector<fs::path> hugging_face_weight_files(const fs::path& weights) {
  if (weights.extension() != ".json") return {weights};
  const JsonObject index = JsonObject::read(weights, kMaxListingBytes);
  const JsonObject places = index.object("weight_map");
  std::set<std::string> names;
  for (const std::string& tensor : places.keys()) names.insert(places.text(tensor));
  if (names.empty()) index.refuse("weight_map", "the file of each tensor");
  std::vector<fs::path> files;
  files.reserve(names.size());
  for (const std::string& name : names) files.push_back(listed_file(weights, name));
  return files;
}

Checkpoint open_hugging_face_config(const fs::path& folder) {
  Checkpoint checkpoint{.config = text_config_of(JsonObject::read(folder / "config.json")), .folder = folder};
  if (!checkpoint.config.has("model_type") && checkpoint.config.has("d_model")) {
    checkpoint.config = translate_original_mamba(checkpoint.config);
    checkpoint.default_tokenizer = "EleutherAI/gpt-neox-20b";
  }
  checkpoint.config = with_generation_tokens(checkpoint.config, folder / "generation_config.json");
  return checkpoint;
}

Checkpoint open_hugging_face(const fs::path& folder) {
  Checkpoint checkpoint = open_hugging_face_config(folder);
  const std::optional<fs::path> weights = find_hugging_face_weights(folder);
  if (!weights) {
    fail(
        "{} has a config.json but no weights; expected model.safetensors, pytorch_model.bin or an index of "
        "either",
        folder.string());
  }
  const std::string file_name = weights->filename();
  if (checkpoint.config.text("transformers_weights", file_name) != file_name) {
    checkpoint.config.refuse("transformers_weights", file_name);
  }
  checkpoint.files = hugging_face_weight_files(*weights);
  for (const auto& [name, tensor] : read_tensors(*weights, checkpoint.files)) {
    if (const std::optional<std::string> text_name = text_name_of(name))
      add_once(checkpoint.tensors, *text_name, tensor);
  }
  checkpoint.config = with_quantizers_file(checkpoint);
  unstack_experts(checkpoint);
  translate_quantized_modules(checkpoint);
  part_expert_matrices(checkpoint);
  // The original Mamba's name, which some of its conversions kept.
  rename_tensor(checkpoint.tensors, "backbone.embedding.weight", "backbone.embeddings.weight");
  // What transformers 5 calls GPT-NeoX's head.
  if (checkpoint.config.text("model_type", "") == "gpt_neox" &&
      !checkpoint.tensors.contains("embed_out.weight")) {
    rename_tensor(checkpoint.tensors, "lm_head.weight", "embed_out.weight");
  }
  return checkpoint;
}

}  // namespace lockstep
