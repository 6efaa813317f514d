#include "models/stored_model.h"

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/views.h"
#include "core/error.h"
#include "core/log.h"

namespace lockstep {
namespace {

std::optional<JsonObject> as_gptj_config(const std::optional<FallbackSizes>& sizes) {
  if (!sizes) return std::nullopt;
  return JsonObject::parse(
      fmt::format(R"({{"model_type": "gptj", "n_head": {}, "n_embd": {}, "n_inner": {}, "vocab_size": {}, )"
                  R"("n_layer": {}, "rotary_dim": {}, "bos_token_id": {}, "eos_token_id": {}}})",
                  sizes->heads, element_count({sizes->heads, sizes->head_dim}).value_or(0), sizes->mlp_width,
                  sizes->vocab, sizes->layers, sizes->rotary_dim, sizes->start_token, sizes->end_token),
      "the sizes in the run's ini");
}

// A model saved without its head, as GPT-2 was, lacks the first part of each name.
TensorMap::const_iterator find_tensor(const TensorMap& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  return found != tensors.end() ? found : tensors.find(name.substr(name.find('.') + 1));
}

// Like transformers, believes a stored head that differs from the embedding over a config that ties them.
bool has_own_head(const TensorMap& tensors, const Architecture& architecture) {
  if (architecture.tied_head.empty()) return false;
  const auto head = tensors.find(architecture.tied_head);
  const auto embedding = find_tensor(tensors, architecture.tied_embedding);
  if (head == tensors.end() || embedding == tensors.end()) return false;
  const ModelInfo& info = architecture.info;
  head->second->expect_shape({info.vocab, info.width});
  embedding->second->expect_shape({info.vocab, info.width});
  return std::ranges::any_of(head->second->row_blocks(), [&](const Block& block) {
    return head->second->read_floats(block) != embedding->second->read_floats(block);
  });
}

// safetensors stores tied tensors once, under either of their names.
void take_head_for_missing_embedding(TensorMap& tensors, const Architecture& architecture) {
  if (architecture.tied_head.empty() || !tensors.contains(architecture.tied_head)) return;
  if (find_tensor(tensors, architecture.tied_embedding) != tensors.end()) return;
  tensors[architecture.tied_embedding] = tensors.extract(architecture.tied_head).mapped();
}

TensorPtr take_apart(TensorPtr tensor, const Source& source) {
  tensor->expect_shape(source.shape);
  if (source.transposed) tensor = transposed(tensor);
  if (source.part.name.empty()) return tensor;
  std::vector<TensorPtr> runs;
  for (int64_t run = 0; run < source.part.rows / source.part.run; ++run) {
    const int64_t first = source.part.first + run * source.part.period;
    runs.push_back(sliced(tensor, Axis::Rows, {first, first + source.part.run}));
  }
  return joined(runs, Axis::Rows);
}

// Masks and rotary frequencies, which older versions of transformers saved beside the weights.
bool is_buffer(std::string_view name) {
  constexpr std::array kEndings = {".attn.bias", ".attention.bias", ".masked_bias", ".causal_mask",
                                   ".inv_freq"};
  return std::any_of(kEndings.begin(), kEndings.end(), [&](const char* end) { return name.ends_with(end); });
}

// A spare tensor within a layer means that the config describes another model. Elsewhere it is a second
// head, such as a classifier.
void check_unused(const StoredModel& model, const std::set<std::string>& used) {
  for (const auto& [name, tensor] : model.checkpoint.tensors) {
    if (used.contains(name) || is_buffer(name) || name == model.architecture.tied_head) continue;
    const std::string dotted = "." + name;
    if (dotted.find(".h.") != std::string::npos || dotted.find(".layers.") != std::string::npos) {
      fail("{} has no place in the {}-layer {} model that {} describes", tensor->origin(),
           model.architecture.info.layers, model.architecture.info.family, model.checkpoint.config.origin());
    }
    log::warn("{} is not used", tensor->origin());
  }
}

void bind_sources(StoredModel& model) {
  const Checkpoint& checkpoint = model.checkpoint;
  std::set<std::string> used;
  std::map<DType, int64_t> parameters;
  for (const Weight& weight : list_weights(model.architecture, {})) {
    for (const auto& [source, block] : weight.segments) {
      if (source.absent()) continue;
      const std::string name = checkpoint.holds_segments ? source.name() : source.tensor;
      const auto found = find_tensor(checkpoint.tensors, name);
      if (found == checkpoint.tensors.end()) {
        fail("{} has no tensor {}, which {} calls for", checkpoint.folder.string(), name,
             checkpoint.config.origin());
      }
      if (checkpoint.holds_segments) found->second->expect_shape({source.rows(), source.cols()});
      model.sources[source.name()] =
          checkpoint.holds_segments ? found->second : take_apart(found->second, source);
      used.insert(found->first);
      parameters[found->second->dtype()] += weight.floats ? 0 : source.rows() * source.cols();
      model.architecture.info.parameters += source.rows() * source.cols();
    }
  }
  check_unused(model, used);
  const auto fewer = [](const auto& a, const auto& b) { return a.second < b.second; };
  model.architecture.info.stored_dtype = std::max_element(parameters.begin(), parameters.end(), fewer)->first;
  model.architecture.info.stored_quantization = checkpoint.quantization;
}

}  // namespace

StoredModel open_stored_model(const std::filesystem::path& folder, const OpenOptions& options) {
  StoredModel model{open_checkpoint(folder, options.ranks, as_gptj_config(options.fallback_sizes))};
  JsonObject& config = model.checkpoint.config;
  model.architecture = read_architecture(config);
  take_head_for_missing_embedding(model.checkpoint.tensors, model.architecture);
  if (has_own_head(model.checkpoint.tensors, model.architecture)) {
    log::warn("{} ties the head to the embedding, but the stored head differs; using the stored head",
              config.origin());
    config = config.with("tie_word_embeddings", "false");
    model.architecture = read_architecture(config);
  }
  bind_sources(model);
  return model;
}

}  // namespace lockstep
