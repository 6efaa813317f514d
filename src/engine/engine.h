#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <unordered_map>

#include "engine/decoding/generation.h"
#include "engine/scheduling/scheduler.h"
#include "engine/speculation/speculator.h"
#include "engine/step_runner.h"
#include "models/model_info.h"

namespace lockstep {

struct EngineStats {
  int64_t steps = 0;
  int64_t computed_tokens = 0;   // Rows run through the model, those of guesses too.
  int64_t generated_tokens = 0;  // Counting every beam.
  int64_t prefilled_requests = 0;
  int64_t reused_tokens = 0;  // Prompt tokens that came from the prefix cache.
  int64_t preemptions = 0;
  int64_t guessed_tokens = 0;   // Those that were run.
  int64_t accepted_tokens = 0;  // Those of them that were right, and so each saved their sequence a step.
};

// Runs requests by continuous batching. It lives on one rank, and is used from one thread.
class Engine {
 public:
  using OnResult = std::function<void(Result&&)>;

  Engine(StepRunner& runner, const SchedulerOptions& options, const ModelInfo& model,
         const RequestLimits& limits, const Tokenizer* tokenizer, GrammarCache* grammars);

  // They apply to all requests from now on, and must outlive them.
  void apply_rules(const ExtraRules& rules) { context_.rules = &rules; }
  // Runs guessed tokens too, in steps where they pay by `costs`, or without those in all. Call it at most
  // once, before the first request.
  void speculate(std::unique_ptr<Guesser> guesser, const std::optional<StepCosts>& costs);

  // `on_result` is called once, from step(); or at once for a request that is refused or asks for nothing.
  // `on_text` gets the text of a request with one sample as it becomes final.
  void submit(Request request, OnResult on_result, Generation::OnText on_text = nullptr);
  // How many waiting sequences the engine wants, beyond those that run.
  int64_t queue_length() const;
  // Whether more requests would help to fill the batch.
  bool wants_requests() const;
  // Of the open requests: samples that have not ended, and beams. A request that only scores counts as one.
  int64_t unfinished_sequences() const;
  bool idle() const { return active_.empty() && in_flight_.empty(); }
  // Runs one step. While idle it only tells the other ranks that this one is alive, so call it now and then.
  void step();

  // Runs the requests to their ends. The results are in the same order.
  std::vector<Result> generate(std::vector<Request> requests);

  const RequestLimits& limits() const { return limits_; }
  EngineStats stats() const;
  int32_t cache_blocks_in_use() const { return scheduler_.blocks_in_use(); }

 private:
  struct Active {
    std::unique_ptr<Generation> generation;
    OnResult on_result;
    bool prefilled = false;
  };

  bool start_forward();
  int64_t add_guesses();
  void request_samples();
  void collect();

  StepRunner& runner_;
  Scheduler scheduler_;
  CountTables tables_{scheduler_.options().limits.runs};
  RequestLimits limits_;
  DecodingContext context_;
  std::optional<int32_t> start_token_;
  std::unique_ptr<Guesser> guesser_;
  std::optional<Speculator> speculator_;
  uint64_t next_request_ = 0;
  std::unordered_map<uint64_t, Active> active_;
  ForwardOrder order_;                      // Of the latest step.
  std::vector<Scheduler::Output> outputs_;  // Its rows of logits.
  int64_t guesses_ = 0;                     // Among its tokens.
  std::deque<StepSamples> in_flight_;       // Of each step whose answers are not yet collected, oldest first.
  SampleResults results_;
  EngineStats stats_;
};

}  // namespace lockstep
