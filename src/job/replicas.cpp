#include "job/replicas.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "core/wire.h"
#include "job/packed_line.h"
#include "job/submit_line.h"

namespace lockstep {

LOCKSTEP_WIRE_FIELDS(Outcome, error, counts)
LOCKSTEP_WIRE_FIELDS(ResultLine, place, text, outcome)

namespace {

constexpr double kHeartbeatSeconds = 0.2;

// Each side's last message says goodbye. One with nothing else in it shows that its sender is alive.
struct ToReplica {
  std::vector<std::string> lines;  // Packed.
  bool goodbye = false;
};
LOCKSTEP_WIRE_FIELDS(ToReplica, lines, goodbye)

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

std::vector<int> Dispatcher::replicas_with_room() const {
  std::vector<int> numbers;
  for (int number = 0; number < std::ssize(replicas_); ++number) {
    if (replicas_[number].load() < full_load_) numbers.push_back(number);
  }
  std::ranges::sort(numbers, {}, [&](int number) { return std::pair(replicas_[number].load(), number); });
  return numbers;
}

void Dispatcher::dispatch(int number, std::vector<ParsedLine> lines) {
  Replica& replica = replicas_[number];
  ToReplica message;
  for (ParsedLine& parsed : lines) {
    if (parsed.requests.empty()) {
      sink_.add(std::move(parsed.label), {});
      continue;
    }
    replica.dispatched += count_sequences(parsed);
    ++unanswered_;
    if (replica.link) {
      message.lines.push_back(pack_line(parsed));
      continue;
    }
    submit_line(engine_, std::move(parsed), [this](Label label, std::vector<Result> results) {
      --unanswered_;
      sink_.add(std::move(label), std::move(results));
    });
  }
  if (replica.link && !message.lines.empty()) replica.link->send(wire::pack(message));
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
          &EngineStats::prefilled_requests, &EngineStats::reused_tokens, &EngineStats::preemptions,
          &EngineStats::guessed_tokens, &EngineStats::accepted_tokens}) {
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
      const auto [lines, goodbye] = wire::unpack<ToReplica>(*message);
      if (goodbye) return report(true);
      for (const std::string& packed : lines) {
        ParsedLine line = unpack_line(packed);
        sequences += count_sequences(line);
        submit_line(engine, std::move(line), [&](const Label& label, const std::vector<Result>& results) {
          finished.push_back(format_result(label, results, format));
        });
      }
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
