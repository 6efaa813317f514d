#include "models/loading/stored_model.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/layouts/detect.h"
#include "checkpoint/views.h"
#include "core/error.h"
#include "core/log.h"
#include "models/families/families.h"

namespace lockstep {
namespace {

// A model saved without its head, as GPT-2 was, lacks the first part of each name: it has "wte.weight" for
// "transformer.wte.weight".
TensorMap::const_iterator find_tensor(const TensorMap& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  return found != tensors.end() ? found : tensors.find(name.substr(name.find('.') + 1));
}

// Whether the config ties the head to the embedding, but a different head is stored. The stored head then
// wins, as it does in transformers.
bool has_own_head(const TensorMap& tensors, const ModelSpec& spec) {
  if (!spec.tied_head) return false;
  const auto head = tensors.find(spec.head.weight.tensor);
  const auto embedding = find_tensor(tensors, spec.embedding.tensor);
  if (head == tensors.end() || embedding == tensors.end()) return false;
  head->second->expect_shape(spec.embedding.shape);
  embedding->second->expect_shape(spec.embedding.shape);
  return std::ranges::any_of(head->second->row_blocks(), [&](const Block& block) {
    return head->second->read_floats(block) != embedding->second->read_floats(block);
  });
}

// safetensors stores tied tensors once, under either of their names.
void take_head_for_missing_embedding(TensorMap& tensors, const ModelSpec& spec) {
  if (!spec.tied_head || !tensors.contains(spec.head.weight.tensor)) return;
  if (find_tensor(tensors, spec.embedding.tensor) != tensors.end()) return;
  tensors[spec.embedding.tensor] = tensors.extract(spec.head.weight.tensor).mapped();
}

// The matrix that `source` describes, as a view of the stored tensor.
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
  const ModelSpec& spec = model.architecture.spec;
  for (const auto& [name, tensor] : model.checkpoint.tensors) {
    if (used.contains(name) || is_buffer(name) || (spec.tied_head && name == spec.head.weight.tensor))
      continue;
    const std::string dotted = "." + name;
    if (dotted.find(".h.") != std::string::npos || dotted.find(".layers.") != std::string::npos) {
      fail("{} has no place in the {}-layer {} model that {} describes", tensor->origin(),
           model.architecture.info.layers, model.architecture.info.family, model.checkpoint.config.origin());
    }
    log::warn("{} is not used", tensor->origin());
  }
}

// Finds a tensor for each of the model's weights, and fills in the info that follows from them.
void bind_sources(StoredModel& model) {
  const Checkpoint& checkpoint = model.checkpoint;
  std::set<std::string> used;
  std::map<DType, int64_t> parameters;
  for (const auto& [source, is_matrix] : list_sources(model.architecture)) {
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
    parameters[found->second->dtype()] += is_matrix ? source.rows() * source.cols() : 0;
    model.architecture.info.parameters += source.rows() * source.cols();
  }
  check_unused(model, used);
  const auto fewer = [](const auto& a, const auto& b) { return a.second < b.second; };
  model.architecture.info.stored_dtype = std::max_element(parameters.begin(), parameters.end(), fewer)->first;
  model.architecture.info.stored_quantization = checkpoint.quantization;
}

}  // namespace

StoredModel open_stored_model(const std::filesystem::path& folder, const OpenOptions& options) {
  StoredModel model{open_checkpoint(folder, options.ranks, options.fallback_config)};
  JsonObject& config = model.checkpoint.config;
  model.architecture = read_architecture(config);
  take_head_for_missing_embedding(model.checkpoint.tensors, model.architecture.spec);
  if (has_own_head(model.checkpoint.tensors, model.architecture.spec)) {
    log::warn("{} ties the head to the embedding, but the stored head differs; using the stored head",
              config.origin());
    config = config.with("tie_word_embeddings", false);
    model.architecture = read_architecture(config);
  }
  bind_sources(model);
  return model;
}

}  // namespace lockstep
