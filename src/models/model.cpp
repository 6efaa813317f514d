#include "models/model.h"

#include "checkpoint/checksum.h"
#include "core/error.h"
#include "models/loader.h"
#include "models/stored_model.h"

namespace lockstep {
namespace {

// A model together with the memory that it points into.
class LoadedModel final : public Model {
 public:
  void forward(Ops& ops, const Step& step, const Caches& caches) override {
    model->forward(ops, step, caches);
  }
  Matrix logits() const override { return model->logits(); }
  Matrix stage_input() const override { return model->stage_input(); }
  Matrix stage_output() const override { return model->stage_output(); }

  Builder::Arenas arenas;
  std::unique_ptr<Model> model;
};

// All that does not depend on where the weights come from.
class ArchitectureSource : public ModelSource {
 public:
  const ModelInfo& info() const override { return architecture().info; }
  void check_rank_count(int ranks) const override { lockstep::check_rank_count(architecture(), ranks); }

  ModelNeeds needs(const Backend& backend, const ModelLayout& layout) const override {
    Builder::Arenas measuring;
    return measure(backend, layout, measuring);
  }

  std::unique_ptr<Model> load(Backend& backend, const ModelLayout& layout) const override {
    Builder::Arenas sizes;
    measure(backend, layout, sizes);
    auto loaded = std::make_unique<LoadedModel>();
    // First, so that no rank fails on its own allocations while the others wait in this one.
    loaded->arenas.collective = Arena(backend, Memory::Collective, sizes.collective.used_bytes());
    loaded->arenas.weights = Arena(backend, Memory::Weights, sizes.weights.used_bytes());
    loaded->arenas.scratch = Arena(backend, Memory::Scratch, sizes.scratch.used_bytes());
    Builder builder(&backend, layout, loaded->arenas);
    loaded->model = architecture().build(builder);

    for (const Builder::Table& table : builder.tables()) {
      const std::vector<float> values = table.compute();
      backend.upload(table.data, values.data(), std::ssize(values) * size_of(DType::F32));
    }
    if (layout.stand_in) {
      randomize_weights(backend, builder.weights(), layout.rank);
    } else {
      fill(backend, builder.weights(), layout.rank);
    }
    return loaded;
  }

 private:
  virtual const Architecture& architecture() const = 0;
  virtual void fill(Backend& backend, const std::vector<Weight>& weights, int rank) const = 0;

  ModelNeeds measure(const Backend& backend, const ModelLayout& layout, Builder::Arenas& arenas) const {
    check_rank_count(layout.ranks);
    if (layout.stages > info().layers) {
      fail("this model has {} layers, too few for {} pipeline stages", info().layers, layout.stages);
    }
    Builder builder(&backend, layout, arenas);
    architecture().build(builder);
    ModelNeeds needs = builder.needs();
    needs.workload.vocab = info().vocab;
    return needs;
  }
};

class CheckpointSource final : public ArchitectureSource {
 public:
  explicit CheckpointSource(StoredModel model) : model_(std::move(model)) {}

  std::filesystem::path folder() const override { return model_.checkpoint.folder; }
  std::string default_tokenizer() const override { return model_.checkpoint.default_tokenizer; }
  std::string fingerprint(Coverage coverage) const override {
    return fingerprint_of(model_.checkpoint, coverage);
  }
  std::string config_fingerprint() const override { return Checksum::of(model_.checkpoint.config.dump()); }

 private:
  const Architecture& architecture() const override { return model_.architecture; }
  void fill(Backend& backend, const std::vector<Weight>& weights, int /*rank*/) const override {
    load_weights(backend, weights, model_.sources);
  }

  StoredModel model_;
};

class PresetSource final : public ArchitectureSource {
 public:
  explicit PresetSource(const JsonObject& config)
      : architecture_(read_architecture(config)), fingerprint_(Checksum::of(config.dump())) {
    architecture_.info.stored_dtype = *parse_dtype(config.text("dtype", "fp32"));
    for (const Weight& weight : list_weights(architecture_, {})) {
      for (const auto& [source, block] : weight.segments) {
        if (!source.absent()) architecture_.info.parameters += source.rows() * source.cols();
      }
    }
  }

  std::filesystem::path folder() const override { return {}; }
  std::string default_tokenizer() const override { return {}; }
  std::string fingerprint(Coverage /*coverage*/) const override { return fingerprint_; }
  std::string config_fingerprint() const override { return fingerprint_; }

 private:
  const Architecture& architecture() const override { return architecture_; }
  void fill(Backend& backend, const std::vector<Weight>& weights, int rank) const override {
    randomize_weights(backend, weights, rank);
  }

  Architecture architecture_;
  std::string fingerprint_;
};

}  // namespace

std::unique_ptr<ModelSource> open_model(const std::filesystem::path& folder, const OpenOptions& options) {
  return std::make_unique<CheckpointSource>(open_stored_model(folder, options));
}

std::unique_ptr<ModelSource> open_preset(const std::string& name, int64_t layers) {
  const JsonObject config = preset_config(name);
  const int64_t all = config.size("num_hidden_layers");
  if (layers > all)
    fail_usage("the preset {} has {} layers, so it cannot be shortened to {}", name, all, layers);
  return std::make_unique<PresetSource>(layers > 0 ? config.with("num_hidden_layers", std::to_string(layers))
                                                   : config);
}

std::vector<std::unique_ptr<ModelSource>> open_test_models() {
  std::vector<std::unique_ptr<ModelSource>> models;
  for (const JsonObject& config : test_configs()) models.push_back(std::make_unique<PresetSource>(config));
  return models;
}

std::unique_ptr<ModelSource> open_gptj_layer(const FallbackSizes& sizes) {
  const std::string config = fmt::format(
      R"({{"model_type": "gptj", "n_layer": 1, "rotary_dim": 0, "n_head": {}, "n_embd": {}, "n_inner": {},)"
      R"( "vocab_size": {}}})",
      sizes.heads, sizes.heads * sizes.head_dim, sizes.mlp_width, sizes.vocab);
  return std::make_unique<PresetSource>(JsonObject::parse(config, "the given sizes"));
}

}  // namespace lockstep
