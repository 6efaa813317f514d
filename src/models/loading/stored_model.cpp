#include "models/loading/stored_model.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "checkpoint/layouts/detect.h"
#include "checkpoint/reordered.h"
#include "checkpoint/views.h"
#include "core/error.h"
#include "core/log.h"
#include "models/families/families.h"
#include "models/loading/merging.h"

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
TensorPtr take_apart(const TensorPtr& tensor, const Source& source) {
  const bool turned_already = source.transposed && tensor->quantization().rows_are_outputs;
  tensor->expect_shape(turned_already ? Shape{source.shape[1], source.shape[0]} : source.shape);
  return rows_of_part(source.transposed && !turned_already ? transposed(tensor) : tensor, source.part);
}

// AutoGPTQ gave every quantized module a bias, of zeros if it had none.
bool is_bias_of_zeros(const TensorMap& tensors, const std::string& name) {
  if (!name.ends_with(".bias")) return false;
  const auto weight = tensors.find(name.substr(0, name.rfind('.')) + ".weight");
  if (weight == tensors.end() || !weight->second->is_quantized()) return false;
  const Tensor& bias = *tensors.at(name);
  return std::ranges::all_of(bias.read_floats(bias.all()), [](float value) { return value == 0; });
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
    if (used.contains(name) || is_buffer(name) || (spec.tied_head && name == spec.head.weight.tensor) ||
        is_bias_of_zeros(model.checkpoint.tensors, name))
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
void bind_sources(StoredModel& model, AdapterMerger* adapter) {
  const Checkpoint& checkpoint = model.checkpoint;
  std::set<std::string> used;
  std::map<DType, int64_t> parameters;
  for (const auto& [source, role] : list_sources(model.architecture)) {
    const std::string name = checkpoint.holds_segments ? source.name() : source.tensor;
    const auto found = find_tensor(checkpoint.tensors, name);
    const bool is_stored = found != checkpoint.tensors.end();
    const TensorPtr replacement = adapter != nullptr ? adapter->replacement_of(source) : nullptr;
    if (!is_stored && !replacement) {
      fail("{} has no tensor {}, which {} calls for", checkpoint.folder.string(), name,
           checkpoint.config.origin());
    }
    if (is_stored) used.insert(found->first);
    TensorPtr matrix = replacement ? replacement : found->second;
    if (checkpoint.holds_segments && !replacement) {
      matrix->expect_shape({source.rows(), source.cols()});
    } else {
      matrix = take_apart(matrix, source);
    }
    if (adapter != nullptr) matrix = adapter->updated(matrix, source);
    model.sources[source.name()] = matrix;
    // peft keeps its copies in fp32, which says nothing of the type that the model wants.
    if (role && is_stored) parameters[found->second->dtype()] += source.rows() * source.cols();
    model.architecture.info.parameters += source.rows() * source.cols();
  }
  if (adapter != nullptr) adapter->require_all_used(checkpoint);
  check_unused(model, used);
  const auto fewer = [](const auto& a, const auto& b) { return a.second < b.second; };
  model.architecture.info.stored_dtype = std::max_element(parameters.begin(), parameters.end(), fewer)->first;
  model.architecture.info.stored_quantization = checkpoint.quantization;
}

// An MLP's hidden units may be numbered in any order. With desc_act, the order that brings each group of the
// last matrix together spares every step a gather, and gives each rank whole groups and not a bit of all.
void sort_by_groups(const MlpSpec& mlp, TensorMap& sources) {
  TensorPtr& down = sources.at(mlp.down.weight.name());
  const auto groups = down->quantization().column_groups;
  const auto is_unquantized = [&](const Source& source) {
    return !source.absent() && !sources.at(source.name())->is_quantized();
  };
  if (!groups || std::ranges::is_sorted(*groups) || down->quantization().input_scales ||
      is_unquantized(mlp.gate.weight) || is_unquantized(mlp.up.weight) || mlp.up.weight.rows() != mlp.width)
    return;
  const auto order = std::make_shared<std::vector<int32_t>>(groups->size());
  std::iota(order->begin(), order->end(), 0);
  std::ranges::stable_sort(*order, {}, [&](int32_t col) { return (*groups)[col]; });
  down = with_columns_in(order, down);
  for (const Source* source : {&mlp.gate.weight, &mlp.gate.bias, &mlp.up.weight, &mlp.up.bias}) {
    if (!source->absent()) sources.at(source->name()) = with_rows_in(order, sources.at(source->name()));
  }
}

void sort_by_groups(const BlockSpec& feed_forward, TensorMap& sources) {
  const auto* experts = std::get_if<ExpertsSpec>(&feed_forward.block);
  if (experts == nullptr) return sort_by_groups(std::get<MlpSpec>(feed_forward.block), sources);
  for (int64_t number = 0; number < experts->count; ++number)
    sort_by_groups(experts->expert(number), sources);
  if (experts->shared) sort_by_groups(*experts->shared, sources);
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
  std::optional<AdapterMerger> adapter;
  if (!options.adapter.empty()) {
    const TensorMap& tensors = model.checkpoint.tensors;
    const auto embedding = find_tensor(tensors, model.architecture.spec.embedding.tensor);
    adapter.emplace(options.adapter, model.checkpoint, model.architecture.spec,
                    embedding != tensors.end() ? embedding->second : nullptr);
    model.architecture = read_architecture(config);
  }
  bind_sources(model, adapter ? &*adapter : nullptr);
  for (const LayerSpec& layer : model.architecture.spec.layers) {
    if (layer.feed_forward) sort_by_groups(*layer.feed_forward, model.sources);
  }
  for (const auto& [name, tensor] : model.sources) {
    if (tensor->is_quantized()) model.architecture.quantized[name] = tensor->quantization();
  }
  return model;
}

}  // namespace lockstep
