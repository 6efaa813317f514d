#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace lockstep {
namespace {

// Chat models often name the token that ends a turn only in the tokenizer's files. Beam search counts the end
// tokens, so none is listed twice, and none that the model cannot emit.
Tokens all_end_tokens(const ModelInfo& model, const Tokenizer* tokenizer) {
  Tokens tokens = model.end_tokens;
  const std::optional<int32_t> token = tokenizer != nullptr ? tokenizer->end_token() : std::nullopt;
  if (token && *token < model.vocab && std::ranges::count(tokens, *token) == 0) tokens.push_back(*token);
  return tokens;
}

}  // namespace

Engine::Engine(StepRunner& runner, const SchedulerOptions& options, const ModelInfo& model,
               const RequestLimits& limits, const Tokenizer* tokenizer, GrammarCache* grammars)
    : runner_(runner),
      scheduler_(options),
      limits_(limits),
      context_{model.vocab, all_end_tokens(model, tokenizer), tokenizer, grammars},
      start_token_(model.start_token) {}

void Engine::speculate(std::unique_ptr<Guesser> guesser, const std::optional<StepCosts>& costs) {
  guesser_ = std::move(guesser);
  context_.guesser = guesser_.get();
  speculator_.emplace(costs);
}

void Engine::submit(Request request, OnResult on_result, Generation::OnText on_text) {
  if (request.prompt.empty() && start_token_) request.prompt = {*start_token_};
  const uint64_t id = next_request_++;
  std::unique_ptr<Generation> generation;
  try {
    check_request(request, limits_);
    generation =
        Generation::start({scheduler_, tables_, context_, id}, std::move(request), std::move(on_text));
  } catch (const Error& error) {
    on_result({.error = error.what()});
    return;
  }
  if (generation->done()) {
    on_result(generation->take_result());
  } else {
    active_.emplace(id, Active{std::move(generation), std::move(on_result)});
  }
}

// A batch's worth of waiting sequences can refill the batch at once, and lets the cache see which prompts
// share a prefix before any of them runs.
int64_t Engine::queue_length() const { return scheduler_.options().limits.runs + 8; }

bool Engine::wants_requests() const { return scheduler_.waiting() < queue_length(); }

int64_t Engine::unfinished_sequences() const {
  int64_t count = 0;
  for (const auto& [id, active] : active_)
    count += std::max<int64_t>(active.generation->unfinished_sequences(), 1);
  return count;
}

void Engine::step() {
  if (idle()) {
    runner_.keep_alive();
    return;
  }
  // Beams, and sequences that ran guesses, cannot be planned until their last results are back. A step
  // started now would run without them.
  const bool must_wait = runner_.runs_ahead() && !in_flight_.empty() && !in_flight_.back().next_may_run_ahead;
  if (must_wait || !start_forward()) {
    if (in_flight_.empty()) fail("internal error: {} requests are open, but none can run", active_.size());
    return collect();
  }
  if (runner_.runs_ahead()) {
    // The previous step's tokens come back while the device runs this pass. This step's penalties and masks
    // need them.
    if (!in_flight_.empty()) collect();
    request_samples();
  } else {
    request_samples();
    if (std::ssize(in_flight_) == runner_.depth()) collect();
  }
}

bool Engine::start_forward() {
  scheduler_.plan(!in_flight_.empty(), order_, outputs_);
  if (order_.batch.runs.empty()) return false;
  guesses_ = add_guesses();
  runner_.forward(order_);
  stats_.guessed_tokens += guesses_;
  ++stats_.steps;
  stats_.computed_tokens += std::ssize(order_.batch.tokens);
  return true;
}

int64_t Engine::add_guesses() {
  if (!speculator_) return 0;
  return speculator_->add_guesses(
      scheduler_, order_, [this](const Sequence& sequence, const GuessLimits& limits) {
        return active_.at(sequence.request_id).generation->guess(sequence.index, limits);
      });
}

void Engine::request_samples() {
  StepSamples& step = in_flight_.emplace_back();
  step.next_may_run_ahead = runner_.runs_ahead() && guesses_ == 0;
  for (int32_t row = 0; row < std::ssize(outputs_); ++row) {
    const auto found =
        active_.find(outputs_[row].request_id);  // It may have ended since the step was planned.
    if (found != active_.end()) found->second.generation->request_samples(outputs_[row], row, step);
  }
  runner_.sample(step.batch);
}

void Engine::collect() {
  runner_.collect(results_);
  const StepSamples step = std::move(in_flight_.front());
  in_flight_.pop_front();
  std::span<const Candidate> later = results_.alternatives;
  for (size_t i = 0; i < step.owners.size(); ++i) {
    const SampleOwner& owner = step.owners[i];
    const std::span alternatives = later.first(step.batch.requests[i].alternatives);
    later = later.subspan(alternatives.size());
    const auto found = active_.find(owner.request_id);
    if (found == active_.end()) continue;  // It failed on an earlier answer.
    Generation& generation = *found->second.generation;
    if (!generation.awaits(owner)) continue;
    if (owner.guesses_before > 0) ++stats_.accepted_tokens;
    if (owner.purpose == SampleOwner::Purpose::NextToken) {
      ++stats_.generated_tokens;
      if (!std::exchange(found->second.prefilled, true)) ++stats_.prefilled_requests;
    }
    generation.answer(owner, results_.winners[i], alternatives);
    if (!generation.done()) continue;
    const auto ended = active_.extract(found);
    ended.mapped().on_result(generation.take_result());
  }
}

std::vector<Result> Engine::generate(std::vector<Request> requests) {
  std::vector<Result> results(requests.size());
  for (size_t next = 0; next < requests.size() || !idle(); step()) {
    for (; next < requests.size() && wants_requests(); ++next) {
      submit(std::move(requests[next]),
             [&results, next](Result&& result) { results[next] = std::move(result); });
    }
  }
  return results;
}

EngineStats Engine::stats() const {
  EngineStats stats = stats_;
  stats.reused_tokens = scheduler_.reused_tokens();
  stats.preemptions = scheduler_.preemptions();
  return stats;
}

}  // namespace lockstep
