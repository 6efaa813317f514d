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
               const RequestLimits& limits, const Tokenizer* tokenizer)
    : runner_(runner),
      scheduler_(options),
      limits_(limits),
      context_{model.vocab, all_end_tokens(model, tokenizer), tokenizer},
      start_token_(model.start_token) {}

void Engine::submit(Request request, OnResult on_result, Generation::OnText on_text) {
  if (request.prompt.empty() && start_token_) request.prompt = {*start_token_};
  try {
    check_request(request, limits_);
  } catch (const Error& error) {
    on_result({.error = error.what()});
    return;
  }
  const uint64_t id = next_request_++;
  auto generation = Generation::start({scheduler_, context_, id}, std::move(request), std::move(on_text));
  if (generation->done()) {
    on_result(generation->take_result());
  } else {
    active_.emplace(id, Active{std::move(generation), std::move(on_result)});
  }
}

// A queue as long as the batch refills it at once, and shows which prefixes are shared before they are run.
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
  // A step launched ahead would leave out the sequences that wait for an answer, and so split the batch.
  const bool hold_back = runner_.can_chain() && !in_flight_.empty() && !all_chained_;
  const bool launched = !hold_back && launch();
  if (in_flight_.empty()) fail("internal error: {} requests are open, but none can run", active_.size());
  if (!launched || std::ssize(in_flight_) == runner_.depth()) collect();
}

bool Engine::launch() {
  scheduler_.plan(!in_flight_.empty(), plan_, outputs_);
  if (plan_.batch.runs.empty()) return false;

  plan_.choices.choices.clear();
  plan_.choices.edits.clear();
  all_chained_ = true;
  std::vector<Asker>& askers = in_flight_.emplace_back();
  std::vector<Ticket> tickets;
  for (int32_t row = 0; row < std::ssize(outputs_); ++row) {
    const uint64_t request = outputs_[row].sequence->request;
    tickets.clear();
    all_chained_ &=
        active_.at(request).generation->ask(outputs_[row], row, runner_.can_chain(), plan_.choices, tickets);
    for (const Ticket& ticket : tickets) {
      askers.push_back({request, ticket, plan_.choices.choices[askers.size()].alternatives});
    }
  }
  runner_.launch(plan_);
  ++stats_.steps;
  stats_.computed_tokens += std::ssize(plan_.batch.tokens);
  return true;
}

void Engine::collect() {
  runner_.collect(chosen_);
  const std::vector<Asker> askers = std::move(in_flight_.front());
  in_flight_.pop_front();
  std::span<const Candidate> later = chosen_.alternatives;
  for (size_t i = 0; i < askers.size(); ++i) {
    const std::span alternatives = later.first(askers[i].alternatives);
    later = later.subspan(alternatives.size());
    const auto found = active_.find(askers[i].request);
    if (found == active_.end()) continue;  // It ended, or failed, on an earlier answer.
    Generation& generation = *found->second.generation;
    if (!generation.awaits(askers[i].ticket)) continue;
    if (askers[i].ticket.purpose == Ticket::Purpose::NextToken) {
      ++stats_.generated_tokens;
      if (!std::exchange(found->second.prefilled, true)) ++stats_.prefilled_requests;
    }
    generation.answer(askers[i].ticket, chosen_.results[i], alternatives);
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
