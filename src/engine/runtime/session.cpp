#include "engine/runtime/session.h"

#include <algorithm>
#include <cstdlib>

#include "checkpoint/hub.h"
#include "checkpoint/layouts/detect.h"
#include "checkpoint/tokenizer_files.h"
#include "core/error.h"
#include "core/log.h"
#include "engine/gpu_check/gpu_check.h"
#include "engine/runtime/cost_estimate.h"
#include "engine/runtime/device.h"
#include "engine/runtime/profile.h"
#include "engine/speculation/lookup_guesser.h"
#include "models/loading/adapter.h"
#include "models/loading/given_tokenizer.h"

namespace lockstep {
namespace {

// Collective. Rank 0 alone calls `find`.
std::filesystem::path find_once(World& world, const std::function<std::filesystem::path()>& find) {
  std::string folder;
  world.on_first_rank([&] { folder = find().string(); });
  world.all().broadcast(folder);
  return folder;
}

bool has_tokenizer_files(const std::filesystem::path& folder) {
  return std::ranges::any_of(kTokenizerFiles,
                             [&](const std::string& name) { return std::filesystem::exists(folder / name); });
}

std::unique_ptr<ModelSource> open_named_model(World& world, const RunOptions& options, int tensor_ranks) {
  const bool needs_weights = options.weight_files == WeightFiles::Needed;
  ModelFolders found;
  const std::filesystem::path folder = find_once(world, [&] {
    found = resolve_model_and_adapter(options.model, options.revision, options.lora,
                                      needs_weights ? Fetch::Model : Fetch::Config);
    return found.model;
  });
  const std::filesystem::path adapter = find_once(world, [&] { return found.adapter; });
  if (!adapter.empty()) log::info("adapter: {}", printable(adapter.string()));
  OpenOptions how{.ranks = tensor_ranks, .fallback_config = options.fallback_config};
  // A hub model's folder may hold only some of its weights.
  const bool checks_weights =
      options.weight_files == WeightFiles::CheckedIfThere && folder == options.model && holds_weights(folder);
  bool config_will_do = !needs_weights && !checks_weights && is_described_by_config(folder);
  world.all().broadcast(&config_will_do, sizeof(config_will_do));  // Hosts may differ in what they hold.
  if (config_will_do) return open_config(folder, adapter);
  world.on_first_rank([&] { require_one_model(folder, how); });
  how.adapter = adapter;
  return open_model(folder, how);
}

// Collective. Each replica's first rank writes text and finds stops, so one without a tokenizer would answer
// otherwise than the rest.
void require_tokenizer_like_rank_0(World& world, bool leads, bool found,
                                   const std::filesystem::path& folder) {
  bool first_found = found;
  world.all().broadcast(&first_found, sizeof(first_found));
  if (!leads || found == first_found) return;
  fail("rank {} finds a tokenizer in {}, and rank {} none. Every host needs the same files at the same paths",
       found ? world.rank() : 0, folder.string(), found ? 0 : world.rank());
}

// Collective. Rank 0 decides, since a launcher may not pass the variable to other hosts.
bool wants_gpu_check(World& world) {
  const char* variable = std::getenv("LOCKSTEP_GPU_CHECK");
  std::string setting = variable != nullptr ? variable : "";
  world.all().broadcast(setting);
  if (setting != "0") return true;
  log::warn(
      "LOCKSTEP_GPU_CHECK=0: this GPU is not checked, and kernels that failed an earlier check are used");
  return false;
}

}  // namespace

std::unique_ptr<ModelSource> open_source(World& world, const RunOptions& options, int tensor_ranks) {
  std::unique_ptr<ModelSource> source = options.preset.empty()
                                            ? open_named_model(world, options, tensor_ranks)
                                            : open_preset(options.preset, options.preset_layers);
  source->check_rank_count(tensor_ranks);
  if (options.stages > source->info().layers) {
    fail("--pp {} is more stages than the model's {} layers", options.stages, source->info().layers);
  }
  return source;
}

std::filesystem::path find_tokenizer(World& world, const RunOptions& options, const ModelSource& source) {
  if (!options.tokenizer.empty()) {
    const std::string revision = options.tokenizer == options.model ? options.revision : "";
    return find_once(world, [&] { return resolve_model(options.tokenizer, Fetch::Tokenizer, revision); });
  }
  const std::string name = source.default_tokenizer();
  if (name.empty()) return source.tokenizer_folder();
  return find_once(world, [&] {
    if (has_tokenizer_files(source.tokenizer_folder())) return source.tokenizer_folder();
    try {
      log::info("this checkpoint ships no tokenizer; using {} (--tokenizer names another)", name);
      return resolve_model(name, Fetch::Tokenizer);
    } catch (const Error& error) {
      log::warn("going on without a tokenizer, so prompts must be token ids: {}", error.what());
      return std::filesystem::path();
    }
  });
}

std::unique_ptr<Tokenizer> open_tokenizer(const std::filesystem::path& folder, const RunOptions& options,
                                          const ModelSource& source) {
  if (folder.empty()) return nullptr;
  return options.tokenizer.empty()
             ? load_tokenizer(folder, source.info().family)
             : load_given_tokenizer(options.tokenizer, folder, source.tokenizer_folder(), source.info());
}

Session::Session(World& world, RunOptions options)
    : world_(world),
      options_(std::move(options)),
      layout_(world, layout_sizes(world.size(), options_.tensor_ranks, options_.stages, options_.replicas)) {
  world.watchdog().set_limit(options_.watchdog_seconds);
  source_ = open_source(world, options_, layout_.sizes().tensor);
  if (options_.load_tokenizer) tokenizer_folder_ = find_tokenizer(world, options_, *source_);
  if (layout_.leads()) tokenizer_ = open_tokenizer(tokenizer_folder_, options_, *source_);
  if (tokenizer_) grammars_ = std::make_unique<GrammarCache>(*tokenizer_, info().vocab);
  world.all().barrier("the other ranks to open the checkpoint");
  require_tokenizer_like_rank_0(world, layout_.leads(), tokenizer_ != nullptr, tokenizer_folder_);
  backend_ = open_device(world, options_, info().native_dtype());
}

Session::~Session() = default;

const MemoryPlan& Session::memory_plan() {
  const auto report = [](const std::string& line) { log::info("{}", line); };
  if (!plan_) plan_ = agree_on_memory(world_, layout_, *source_, *backend_, options_, report);
  return *plan_;
}

RequestLimits Session::request_limits() {
  const MemoryPlan& plan = memory_plan();
  RequestLimits limits{
      .vocab = info().vocab, .max_length = plan.max_length, .has_tokenizer = tokenizer_ != nullptr};
  if (options_.user_set_max_length && plan.max_length == options_.max_length)
    limits.length_set_by = "--max-model-len";
  if (plan.cache_sets_length) limits.length_set_by = "the cache that fits in memory";
  return limits;
}

void Session::load() {
  if (!options_.gemm_profile.empty())
    use_profile(world_, options_.gemm_profile, *backend_,
                tuned_model_name(*backend_, *source_, options_.quantization));
  const MemoryPlan& plan = memory_plan();
  log::info("weights: {}, stored as {}; run as {}, quantization {}, cache {}",
            options_.preset.empty() ? source_->folder().string() : "random", name_of(info().stored_dtype),
            name_of(backend_->info().dtype), info().quantization_under(plan.layout.quantization),
            info().has_attention() ? name_of(backend_->info().kv_type) : "fp32");
  if (backend_->info().capabilities.has_variants && wants_gpu_check(world_))
    check_gpu(world_, layout_, *backend_, {*source_, plan.layout, options_});
  const double start = now_seconds();
  {
    const Watchdog::Wait waiting(world_.watchdog(), "the devices to connect");
    backend_->join(layout_.tensor());
    backend_->prepare(plan.needs.workload);
  }
  runner_ = std::make_unique<Runner>(world_.watchdog(), layout_, *backend_,
                                     source_->load(*backend_, plan.layout), plan);
  backend_->executor().synchronize();
  world_.all().barrier("the other ranks to load their weights");
  log::info("loaded {} ({:.4g} million parameters) in {}", info().family, info().parameters / 1e6,
            format_duration(now_seconds() - start));
}

void Session::run(const std::function<void(Engine&)>& lead) {
  load();
  if (layout_.leads()) {
    Engine engine(*runner_, plan_->scheduler, info(), request_limits(), tokenizer_.get(), grammars_.get());
    if (options_.speculation != Speculation::Off) {
      std::optional<StepCosts> costs;
      if (options_.speculation == Speculation::Auto) costs = estimate_step_costs(*plan_, info(), *backend_);
      engine.speculate(make_lookup_guesser(info().vocab, tokenizer_.get()), costs);
    }
    lead(engine);
    while (!engine.idle()) engine.step();
    runner_->stop();
  } else {
    runner_->serve();
  }
  const Watchdog::Wait waiting(world_.watchdog(), "the device to finish");
  backend_->executor().synchronize();
  if (!options_.gemm_profile.empty())
    report_profile_use(options_.gemm_profile, backend_->tuner().gemm_table());
}

}  // namespace lockstep
