#pragma once

#include <functional>
#include <memory>

#include "engine/engine.h"
#include "engine/run_options.h"
#include "engine/runtime/memory_plan.h"
#include "engine/runtime/runner.h"
#include "parallel/layout.h"

namespace lockstep {

// A model on the job's ranks, from its name to a running engine. Every rank makes the same calls.
class Session {
 public:
  // Opens and checks the checkpoint and the tokenizer, and takes a device. No weight is read yet.
  Session(World& world, RunOptions options);
  ~Session();

  const RunOptions& options() const { return options_; }
  const ModelSource& source() const { return *source_; }
  const ModelInfo& info() const { return source_->info(); }
  Backend& backend() { return *backend_; }
  RankLayout& layout() { return layout_; }
  // Null without one, and on ranks that run no engine.
  const Tokenizer* tokenizer() const { return tokenizer_.get(); }
  GrammarCache* grammars() { return grammars_.get(); }  // Null where the tokenizer is.
  const std::filesystem::path& tokenizer_folder() const { return tokenizer_folder_; }

  // The first call is collective: it makes the plan and prints it, or throws if the model cannot fit.
  const MemoryPlan& memory_plan();
  // Calls memory_plan().
  RequestLimits request_limits();

  // Loads the weights, then calls `lead` on the first rank of each replica; the other ranks run its steps.
  // When all have returned, reports the profile's hits and misses. Call it once.
  void run(const std::function<void(Engine&)>& lead);
  // Valid within `lead`.
  Runner& runner() { return *runner_; }

 private:
  void load();

  World& world_;
  RunOptions options_;
  RankLayout layout_;
  std::unique_ptr<ModelSource> source_;
  std::filesystem::path tokenizer_folder_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::unique_ptr<GrammarCache> grammars_;
  std::unique_ptr<Backend> backend_;
  std::optional<MemoryPlan> plan_;
  std::unique_ptr<Runner> runner_;
};

// Collective: rank 0 downloads the model if it must, and all ranks open it.
std::unique_ptr<ModelSource> open_source(World& world, const RunOptions& options, int tensor_ranks);

// Collective. The folder with the tokenizer, or empty if there is none.
std::filesystem::path find_tokenizer(World& world, const RunOptions& options, const ModelSource& source);
// Null if that folder holds none.
std::unique_ptr<Tokenizer> open_tokenizer(const std::filesystem::path& folder, const RunOptions& options,
                                          const ModelSource& source);

}  // namespace lockstep
