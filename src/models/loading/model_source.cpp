#include "models/loading/model_source.h"

#include <nlohmann/json.hpp>

#include "checkpoint/checksum.h"
#include "checkpoint/layouts/detect.h"
#include "checkpoint/layouts/hugging_face.h"
#include "checkpoint/quantizers/scheme.h"
#include "checkpoint/shards/shards.h"
#include "core/error.h"
#include "models/families/families.h"
#include "models/loading/loader.h"
#include "models/loading/merging.h"
#include "models/loading/presets.h"
#include "models/loading/stored_model.h"

namespace lockstep {
namespace {

// What checkpoints and presets have in common: everything but where the weights' values come from.
class ArchitectureSource : public ModelSource {
 public:
  const ModelInfo& info() const override { return architecture().info; }
  const ModelSpec& spec() const override { return architecture().spec; }
  void check_rank_count(int ranks) const override { lockstep::check_rank_count(architecture(), ranks); }

  ModelNeeds needs(const Backend& backend, const ModelLayout& layout) const override {
    Builder::Arenas measuring;
    return measure(backend, layout, measuring);
  }

  std::unique_ptr<Model> load(Backend& backend, const ModelLayout& layout) const override {
    Builder::Arenas sizes;
    measure(backend, layout, sizes);
    DeviceMemory& memory = backend.memory();
    Builder::Arenas arenas;
    // Allocating this can wait for the other ranks. It comes first, so that none is left waiting for a rank
    // that ran out of memory for its weights or scratch.
    arenas.collective = Arena(memory, Memory::Collective, sizes.collective.used_bytes());
    arenas.weights = Arena(memory, Memory::Weights, sizes.weights.used_bytes());
    arenas.scratch = Arena(memory, Memory::Scratch, sizes.scratch.used_bytes());
    Builder builder(&backend, layout, architecture().quantized, arenas);
    auto model = std::make_unique<Model>(builder, spec());

    for (const auto& [formula, positions, data] : builder.position_tables()) {
      const std::vector<float> values = tabulate(formula, positions);
      memory.upload(data, values.data(), std::ssize(values) * size_of(DType::F32));
    }
    if (layout.stand_in) {
      randomize_weights(backend, builder.weights(), layout.rank);
    } else {
      fill(backend, builder.weights(), layout.rank);
    }
    model->own(std::move(arenas));
    return model;
  }

 private:
  virtual const Architecture& architecture() const = 0;
  virtual void fill(Backend& backend, const std::vector<Weight>& weights, int rank) const = 0;

  ModelNeeds measure(const Backend& backend, const ModelLayout& layout, Builder::Arenas& arenas) const {
    check_rank_count(layout.ranks);
    if (layout.stages > info().layers) {
      fail("this model has {} layers, too few for {} pipeline stages", info().layers, layout.stages);
    }
    Builder builder(&backend, layout, architecture().quantized, arenas);
    const Model declared(builder, spec());
    ModelNeeds needs = builder.needs();
    needs.workload.vocab = info().vocab;
    return needs;
  }
};

class CheckpointSource final : public ArchitectureSource {
 public:
  explicit CheckpointSource(StoredModel model) : model_(std::move(model)) {}

  std::filesystem::path folder() const override { return model_.checkpoint.folder; }
  std::filesystem::path tokenizer_folder() const override { return tokenizer_folder_of(model_.checkpoint); }
  std::string default_tokenizer() const override { return model_.checkpoint.default_tokenizer; }
  std::string fingerprint(Coverage coverage) const override {
    return fingerprint_of(model_.checkpoint, coverage);
  }
  std::string files_stamp() const override { return files_stamp_of(model_.checkpoint); }
  std::string config_fingerprint() const override { return Checksum::of(model_.checkpoint.config.dump()); }

 private:
  const Architecture& architecture() const override { return model_.architecture; }
  void fill(Backend& backend, const std::vector<Weight>& weights, int /*rank*/) const override {
    load_weights(backend, weights, model_.sources);
  }

  StoredModel model_;
};

// Random weights in the shape that a config gives.
class RandomSource final : public ArchitectureSource {
 public:
  explicit RandomSource(const JsonObject& config) : RandomSource(Checkpoint{.config = config}) {}
  explicit RandomSource(Checkpoint without_weights)
      : checkpoint_(std::move(without_weights)),
        architecture_(read_architecture(checkpoint_.config)),
        fingerprint_(Checksum::of(checkpoint_.config.dump())) {
    architecture_.info.stored_dtype = stated_dtype(checkpoint_.config);
    // Only the tensors would show which matrices are quantized. In nearly all checkpoints it is the layers'.
    const std::optional<QuantScheme> scheme = read_quant_scheme(checkpoint_.config);
    if (scheme && scheme->usual.is_quantized()) architecture_.info.stored_quantization = scheme->name;
    for (const auto& [source, role] : list_sources(architecture_)) {
      architecture_.info.parameters += source.rows() * source.cols();
      if (scheme &&
          (role == MatrixRole::Expert || (role == MatrixRole::Layer && scheme->packing != Packing::Mxfp4)))
        architecture_.quantized[source.name()] = {scheme->usual};
    }
  }

  std::filesystem::path folder() const override { return checkpoint_.folder; }
  std::filesystem::path tokenizer_folder() const override { return tokenizer_folder_of(checkpoint_); }
  std::string default_tokenizer() const override { return checkpoint_.default_tokenizer; }
  std::string fingerprint(Coverage /*coverage*/) const override { return fingerprint_; }
  std::string files_stamp() const override { return fingerprint_; }
  std::string config_fingerprint() const override { return fingerprint_; }

 private:
  const Architecture& architecture() const override { return architecture_; }
  void fill(Backend& backend, const std::vector<Weight>& weights, int rank) const override {
    randomize_weights(backend, weights, rank);
  }

  Checkpoint checkpoint_;
  Architecture architecture_;
  std::string fingerprint_;
};

}  // namespace

std::unique_ptr<ModelSource> open_model(const std::filesystem::path& folder, const OpenOptions& options) {
  return std::make_unique<CheckpointSource>(open_stored_model(folder, options));
}

bool is_described_by_config(const std::filesystem::path& folder) {
  const bool has_other_layout = holds_weights(folder) ? !find_hugging_face_weights(folder) ||
                                                            std::filesystem::exists(folder / kManifestName)
                                                      : !rank_folders(folder).empty();
  return !has_other_layout && std::filesystem::exists(folder / "config.json");
}

std::unique_ptr<ModelSource> open_config(const std::filesystem::path& folder,
                                         const std::filesystem::path& adapter) {
  Checkpoint checkpoint = open_hugging_face_config(folder);
  if (!adapter.empty()) {
    const AdapterMerger changes_the_config(adapter, checkpoint, read_architecture(checkpoint.config).spec,
                                           nullptr);
  }
  return std::make_unique<RandomSource>(std::move(checkpoint));
}

std::unique_ptr<ModelSource> open_preset(const std::string& name, int64_t layers) {
  const JsonObject config = preset_config(name);
  const int64_t all = config.size("num_hidden_layers");
  if (layers > all)
    fail_usage("the preset {} has {} layers, so it cannot be shortened to {}", name, all, layers);
  return std::make_unique<RandomSource>(layers > 0 ? config.with("num_hidden_layers", layers) : config);
}

std::vector<std::unique_ptr<ModelSource>> open_test_models() {
  std::vector<std::unique_ptr<ModelSource>> models;
  for (const JsonObject& config : test_configs()) models.push_back(open_random_model(config));
  return models;
}

std::unique_ptr<ModelSource> open_random_model(const JsonObject& config) {
  return std::make_unique<RandomSource>(config);
}

}  // namespace lockstep
