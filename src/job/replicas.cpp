#include "job/replicas.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "core/wire.h"
#include "job/submit_line.h"

namespace lockstep {

LOCKSTEP_WIRE_FIELDS(GrammarSpec, kind, source, compact_json, tools, call_form, several_calls, reasoning)
LOCKSTEP_WIRE_FIELDS(Decoding, max_tokens, min_tokens, n, temperature, top_k, top_p, min_p, seed,
                     repetition_penalty, presence_penalty, frequency_penalty, logit_bias,
                     no_repeat_ngram_size, bad_phrases, allowed_tokens, grammar, ignore_eos, stop_token_ids,
                     stop, include_stop, skip_special_tokens, beam_width, length_penalty, logprobs,
                     prompt_logprobs)
LOCKSTEP_WIRE_FIELDS(Request, prompt, decoding, first_scored)
LOCKSTEP_WIRE_FIELDS(ScoredToken, logprob, alternatives)
LOCKSTEP_WIRE_FIELDS(Completion, tokens, text, finish_reason, scores)
LOCKSTEP_WIRE_FIELDS(PromptLabel, length, tokens, text)
LOCKSTEP_WIRE_FIELDS(ReplyForm, reasoning, tool_use, tool_names, several_calls, constrained, continues)
LOCKSTEP_WIRE_FIELDS(Label, position, place, line, custom_id, metadata, enveloped, model, prompts,
                     continuations, logprobs, prompt_logprobs, echo, shows_prompt_ids, skips_special, reply,
                     open_ended, warning, error)
LOCKSTEP_WIRE_FIELDS(ParsedLine, label, requests)
LOCKSTEP_WIRE_FIELDS(Outcome, error, counts)
LOCKSTEP_WIRE_FIELDS(ResultLine, place, text, outcome)

namespace {

constexpr double kHeartbeatSeconds = 0.2;

// Each side's last message says goodbye. One with nothing else in it shows that its sender is alive.
struct ToReplica {
  std::optional<ParsedLine> line;
  bool goodbye = false;
};
LOCKSTEP_WIRE_FIELDS(ToReplica, line, goodbye)

struct FromReplica {
  std::vector<ResultLine> lines;
  EngineStats stats;
  int64_t ended_sequences = 0;  // In all, so far.
  bool goodbye = false;
};
LOCKSTEP_WIRE_FIELDS(FromReplica, lines, stats, ended_sequences, goodbye)

int64_t count_sequences(const ParsedLine& parsed) {
  int64_t count = 0;
  for (const Request& request : parsed.requests) count += request.decoding.sequences();
  return count;
}

}  // namespace

ReplicaLink::ReplicaLink(Communicator& replicas, int peer, double silence_limit)
    : replicas_(&replicas),
      peer_(peer),
      silence_limit_(silence_limit),
      last_sent_(now_seconds()),
      last_polled_(last_sent_) {}

void ReplicaLink::send(std::string message) {
  replicas_->send(peer_, std::move(message));
  last_sent_ = now_seconds();
}

bool ReplicaLink::overdue() const { return now_seconds() - last_sent_ > kHeartbeatSeconds; }

std::optional<std::string> ReplicaLink::poll() {
  std::optional<std::string> message = replicas_->try_receive(peer_);
  // A long gap between polls is this side's doing, or the whole job was suspended.
  const double now = now_seconds();
  silence_ = message ? 0 : silence_ + std::min(now - last_polled_, 1.0);
  if (silence_limit_ > 0 && silence_ > silence_limit_) {
    fail(
        "the job has stalled: replica {} waited more than {} s for a word from replica {} (--watchdog sets "
        "the limit)",
        replicas_->rank(), silence_limit_, peer_);
  }
  last_polled_ = now;
  return message;
}

Dispatcher::Dispatcher(Session& session, Engine& engine, ResultSink& sink)
    : engine_(engine),
      sink_(sink),
      full_load_(session.memory_plan().scheduler.limits.runs + engine.queue_length()),
      replicas_(session.layout().sizes().replicas) {
  for (int peer = 1; peer < std::ssize(replicas_); ++peer) {
    replicas_[peer].link.emplace(session.layout().replicas(), peer, session.options().watchdog_seconds);
  }
}

bool Dispatcher::has_room() const {
  return std::ranges::min_element(replicas_, {}, &Replica::load)->load() < full_load_;
}

void Dispatcher::dispatch(ParsedLine parsed) {
  if (parsed.requests.empty()) return sink_.add(std::move(parsed.label), {});
  Replica& replica = *std::ranges::min_element(replicas_, {}, &Replica::load);
  replica.dispatched += count_sequences(parsed);
  ++unanswered_;
  if (replica.link) return replica.link->send(wire::pack(ToReplica{std::move(parsed)}));
  submit_line(engine_, std::move(parsed), [this](Label label, std::vector<Result> results) {
    --unanswered_;
    sink_.add(std::move(label), std::move(results));
  });
}

void Dispatcher::exchange() {
  replicas_[0].ended = replicas_[0].dispatched - engine_.unfinished_sequences();
  for (Replica& replica : replicas_) {
    while (replica.link) {
      const std::optional<std::string> message = replica.link->poll();
      if (!message) break;
      auto report = wire::unpack<FromReplica>(*message);
      replica.stats = report.stats;
      replica.ended = report.ended_sequences;
      unanswered_ -= std::ssize(report.lines);
      for (ResultLine& line : report.lines) sink_.add(std::move(line));
      if (report.goodbye) replica.link.reset();
    }
    if (replica.link && !dismissed_ && replica.link->overdue()) replica.link->send(wire::pack(ToReplica{}));
  }
}

// Both sides say goodbye last, so that no message is left unreceived when MPI shuts down.
void Dispatcher::dismiss() {
  dismissed_ = true;
  for (Replica& replica : replicas_) {
    if (replica.link) replica.link->send(wire::pack(ToReplica{.goodbye = true}));
  }
  while (std::ranges::any_of(replicas_, [](const Replica& replica) { return replica.link.has_value(); })) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    exchange();
    engine_.step();
  }
}

EngineStats Dispatcher::stats() const {
  EngineStats total = engine_.stats();
  for (const Replica& replica : replicas_) {
    for (const auto count :
         {&EngineStats::steps, &EngineStats::computed_tokens, &EngineStats::generated_tokens,
          &EngineStats::prefilled_requests, &EngineStats::reused_tokens, &EngineStats::preemptions}) {
      total.*count += replica.stats.*count;
    }
  }
  return total;
}

void serve_dispatcher(World& world, Session& session, Engine& engine, const ResultFormat& format) {
  // Rank 0 gives up first, so that one message is printed.
  const double limit = session.options().watchdog_seconds;
  ReplicaLink link(session.layout().replicas(), 0, limit > 0 ? limit + 3 : 0);
  int64_t sequences = 0;
  std::vector<ResultLine> finished;
  const auto report = [&](bool goodbye) {
    link.send(wire::pack(FromReplica{std::exchange(finished, {}), engine.stats(),
                                     sequences - engine.unfinished_sequences(), goodbye}));
  };
  for (;;) {
    while (const std::optional<std::string> message = link.poll()) {
      auto [line, goodbye] = wire::unpack<ToReplica>(*message);
      if (goodbye) return report(true);
      if (!line) continue;
      sequences += count_sequences(*line);
      submit_line(engine, std::move(*line), [&](const Label& label, const std::vector<Result>& results) {
        finished.push_back(format_result(label, results, format));
      });
    }
    if (engine.idle()) {
      world.check_peers();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    engine.step();
    if (!finished.empty() || link.overdue()) report(false);
  }
}

}  // namespace lockstep
