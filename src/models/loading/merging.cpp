#include "models/loading/merging.h"

#include <nlohmann/json.hpp>

#include "checkpoint/low_rank.h"
#include "core/error.h"

namespace lockstep {
namespace {

[[noreturn]] void refuse_quantized(const std::filesystem::path& adapter, const std::string& base,
                                   const std::string& format) {
  fail(
      "the adapter {} cannot be merged into {}, which is quantized ({}). Name the unquantized model with "
      "--model and the adapter with --lora; --quantize then shrinks the merged weights",
      adapter.string(), base, format);
}

}  // namespace

AdapterMerger::AdapterMerger(const std::filesystem::path& folder, Checkpoint& checkpoint,
                             const ModelSpec& spec, const TensorPtr& embedding)
    : adapter_(open_adapter(folder, checkpoint.config.text("model_type"))) {
  // gpt-oss is published only in MXFP4, which leaves all but its experts as they are.
  if (checkpoint.quantization != "none" && checkpoint.quantization != "mxfp4")
    refuse_quantized(folder, checkpoint.folder.string(), checkpoint.quantization);
  checkpoint.files.insert(checkpoint.files.end(), adapter_.files.begin(), adapter_.files.end());
  checkpoint.adapter_folder = folder;
  if (spec.tied_head) untie(checkpoint, spec, embedding);
  const auto saved = adapter_.replacements.find(spec.embedding.tensor);
  if (saved != adapter_.replacements.end() && saved->second.tensor &&
      saved->second.tensor->rows() != spec.vocab)
    checkpoint.config = checkpoint.config.with("vocab_size", saved->second.tensor->rows());
}

// Unmerged, peft changes only the side of a tied pair that the adapter names. With ensure_weight_tying it
// saves both.
void AdapterMerger::untie(Checkpoint& checkpoint, const ModelSpec& spec, const TensorPtr& embedding) {
  const std::array names = {spec.embedding.tensor, spec.head.weight.tensor};
  TensorPtr shared = embedding;
  bool is_changed = false;
  for (const std::string& name : names) {
    const auto found = adapter_.replacements.find(name);
    is_changed = is_changed || adapter_.updates.contains(name) || found != adapter_.replacements.end();
    if (found != adapter_.replacements.end() && found->second.stays_tied) shared = found->second.tensor;
  }
  if (!is_changed) return;
  for (const std::string& name : names) adapter_.replacements.try_emplace(name, Replacement{shared});
  checkpoint.config = checkpoint.config.with("tie_word_embeddings", false);
}

TensorPtr AdapterMerger::replacement_of(const Source& source) {
  used_.insert(source.tensor);
  const auto found = adapter_.replacements.find(source.tensor);
  return found != adapter_.replacements.end() ? found->second.tensor : nullptr;
}

// peft stores an update as [outputs, inputs] for GPT-2's transposed weights too, whatever fan_in_fan_out
// says.
TensorPtr AdapterMerger::updated(const TensorPtr& matrix, const Source& source) {
  const auto found = adapter_.updates.find(source.tensor);
  if (found == adapter_.updates.end()) return matrix;
  if (matrix->is_quantized())
    refuse_quantized(adapter_.folder, source.tensor, describe(matrix->quantization().format));
  const auto& [left, right, factor] = found->second;
  const int64_t outputs = source.shape[source.transposed ? 1 : 0];
  if (left->rows() != outputs || right->cols() != source.cols()) {
    fail(
        "{} is for a weight of {} x {}, but the model's {} is {} x {}. The adapter was trained on another "
        "model",
        left->origin(), left->rows(), right->cols(), source.tensor, outputs, source.cols());
  }
  return plus_low_rank(matrix, rows_of_part(left, source.part), right, factor);
}

void AdapterMerger::require_all_used(const Checkpoint& checkpoint) const {
  const auto require_used = [&](const std::string& name, const TensorPtr& tensor) {
    if (used_.contains(name)) return;
    fail(
        "{} changes {}, which the model in {} does not have. The adapter was trained on another model, or is "
        "not "
        "plain LoRA",
        tensor->origin(), excerpt(name), checkpoint.folder.string());
  };
  for (const auto& [name, update] : adapter_.updates) require_used(name, update.left);
  for (const auto& [name, replacement] : adapter_.replacements) require_used(name, replacement.tensor);
}

}  // namespace lockstep
