#include "job/replicas.h"

#include <algorithm>
#include <utility>

#include "core/wire.h"

namespace lockstep {
namespace {

constexpr double kHeartbeatSeconds = 0.2;

// To a replica: a Word; with Request, its InputLine.
// From one: a Word, its EngineStats and how many of its sequences have ended, then any number of ResultLines.
enum class Word : char { Alive, Request, Goodbye };

int64_t count_sequences(const ParsedLine& parsed) {
  int64_t count = 0;
  for (const Request& request : parsed.requests) count += request.decoding.sequences();
  return count;
}

// Calls `done` once every prompt of the line has its result.
void submit_line(Engine& engine, ParsedLine parsed, std::function<void(Label, std::vector<Result>)> done) {
  struct Gathering {
    Label label;
    std::vector<Result> results;
    size_t awaited;
    std::function<void(Label, std::vector<Result>)> done;
  };
  const size_t count = parsed.requests.size();
  if (count == 0) return done(std::move(parsed.label), {});
  const auto line = std::make_shared<Gathering>(
      Gathering{std::move(parsed.label), std::vector<Result>(count), count, std::move(done)});
  for (size_t i = 0; i < count; ++i) {
    engine.submit(std::move(parsed.requests[i]), [line, i](Result&& result) {
      line->results[i] = std::move(result);
      if (--line->awaited == 0) line->done(std::move(line->label), std::move(line->results));
    });
  }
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

Dealer::Dealer(Session& session, Engine& engine, ResultWriter& writer)
    : engine_(engine),
      writer_(writer),
      full_load_(session.memory_plan().scheduler.limits.runs + engine.queue_length()),
      replicas_(session.layout().sizes().replicas) {
  for (int peer = 1; peer < std::ssize(replicas_); ++peer) {
    replicas_[peer].link.emplace(session.layout().replicas(), peer, session.options().watchdog_seconds);
  }
}

bool Dealer::has_room() const {
  return std::ranges::min_element(replicas_, {}, &Replica::load)->load() < full_load_;
}

void Dealer::deal(RequestReader::Item item) {
  const InputLine& input = item.input;
  if (item.parsed.requests.empty()) return writer_.add(std::move(item.parsed.label), {});
  Replica& replica = *std::ranges::min_element(replicas_, {}, &Replica::load);
  replica.dealt += count_sequences(item.parsed);
  ++unanswered_;
  if (replica.link) {
    replica.link->send(wire::pack(Word::Request, input.position, input.line.number, input.line.text,
                                  input.custom_id, input.enveloped));
    return;
  }
  submit_line(engine_, std::move(item.parsed), [this](Label label, std::vector<Result> results) {
    --unanswered_;
    writer_.add(std::move(label), std::move(results));
  });
}

void Dealer::exchange() {
  replicas_[0].ended = replicas_[0].dealt - engine_.unfinished_sequences();
  for (Replica& replica : replicas_) {
    while (replica.link) {
      const std::optional<std::string> message = replica.link->poll();
      if (!message) break;
      std::string_view rest = *message;
      Word word{};
      wire::unpack(rest, word, replica.stats, replica.ended);
      while (!rest.empty()) {
        ResultLine line;
        wire::unpack(rest, line.position, line.text, line.failed, line.prompt_tokens, line.completion_tokens);
        --unanswered_;
        writer_.add(std::move(line));
      }
      if (word == Word::Goodbye) replica.link.reset();
    }
    if (replica.link && !dismissed_ && replica.link->overdue()) replica.link->send(wire::pack(Word::Alive));
  }
}

// Both sides say goodbye last, so that no message is left unreceived when MPI shuts down.
void Dealer::dismiss() {
  dismissed_ = true;
  for (Replica& replica : replicas_) {
    if (replica.link) replica.link->send(wire::pack(Word::Goodbye));
  }
  while (std::ranges::any_of(replicas_, [](const Replica& replica) { return replica.link.has_value(); })) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    exchange();
    engine_.step();
  }
}

EngineStats Dealer::stats() const {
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

void serve_dealer(World& world, Session& session, Engine& engine, const RequestParser& parser,
                  const ResultFormat& format) {
  // Rank 0 gives up first, so that one message is printed.
  const double limit = session.options().watchdog_seconds;
  ReplicaLink link(session.layout().replicas(), 0, limit > 0 ? limit + 3 : 0);
  int64_t sequences = 0;
  const auto report = [&](Word word) {
    return wire::pack(word, engine.stats(), sequences - engine.unfinished_sequences());
  };
  std::string results;
  for (;;) {
    while (const std::optional<std::string> message = link.poll()) {
      std::string_view rest = *message;
      Word word{};
      wire::unpack(rest, word);
      if (word == Word::Goodbye) {
        link.send(report(Word::Goodbye));
        return;
      }
      if (word != Word::Request) continue;
      InputLine input;
      wire::unpack(rest, input.position, input.line.number, input.line.text, input.custom_id,
                   input.enveloped);
      ParsedLine parsed = parser.parse(input);
      sequences += count_sequences(parsed);
      submit_line(engine, std::move(parsed), [&](const Label& label, const std::vector<Result>& answers) {
        const ResultLine out = format_result(label, answers, format);
        results += wire::pack(out.position, out.text, out.failed, out.prompt_tokens, out.completion_tokens);
      });
    }
    if (engine.idle()) {
      world.check_peers();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    engine.step();
    if (!results.empty() || link.overdue()) link.send(report(Word::Alive) + std::exchange(results, {}));
  }
}

}  // namespace lockstep
