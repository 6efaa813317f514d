#pragma once

#include "engine/runtime/session.h"
#include "job/result_sink.h"

// Data parallelism. Rank 0 sends parsed requests to the replicas' first ranks, and gets result lines back.
namespace lockstep {

// Messages to and from one other replica. Each side speaks at least a few times a second, so silence means
// that the other has stalled or is cut off.
class ReplicaLink {
 public:
  ReplicaLink(Communicator& replicas, int peer, double silence_limit);

  void send(std::string message);
  bool overdue() const;  // It is time to say something, if only that this side is alive.
  std::optional<std::string> poll();

 private:
  Communicator* replicas_;
  int peer_;
  double silence_limit_;
  double last_sent_;
  double last_polled_;
  double silence_ = 0;
};

// Rank 0's view of all replicas, its own among them.
class Dispatcher {
 public:
  Dispatcher(Session& session, Engine& engine, ResultSink& sink);

  std::vector<int> replicas_with_room() const;  // The one with the least to do comes first.
  // The replica's engine gets all the lines before its next step.
  void dispatch(int number, std::vector<ParsedLine> lines);
  void exchange();  // Takes in the other replicas' results, and notes what each has left.
  bool all_answered() const { return unanswered_ == 0; }
  void dismiss();

  EngineStats stats() const;  // Summed.

 private:
  struct Replica {
    std::optional<ReplicaLink> link;  // None for rank 0's own.
    // These count sequences, not lines: one slow sample keeps its whole line open, but takes one batch slot.
    int64_t dispatched = 0;
    int64_t ended = 0;
    EngineStats stats;

    int64_t load() const { return dispatched - ended; }
  };

  Engine& engine_;
  ResultSink& sink_;
  int64_t full_load_;
  bool dismissed_ = false;
  std::vector<Replica> replicas_;
  int64_t unanswered_ = 0;  // Lines.
};

// On the first rank of every other replica: answers what rank 0 sends, until that dismisses it.
void serve_dispatcher(World& world, Session& session, Engine& engine, const ResultFormat& format);

}  // namespace lockstep
