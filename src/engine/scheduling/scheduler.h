#pragma once

#include <functional>
#include <set>

#include "engine/scheduling/forecast.h"

namespace lockstep {

struct SchedulerOptions {
  StepLimits limits;  // limits.runs is the number of batch slots: how many sequences may run at once.
  CacheOptions cache;
  int32_t micro_batches = 1;   // Steps that are in flight at once in a pipeline, and share the sequences.
  bool fixed_batches = false;  // Admit no sequence until the whole batch has ended.
  // If above 0, a sequence that grows past this is computed again, as Run::is_long.
  int32_t short_length = 0;
};

// Decides what each step runs. It knows tokens and cache blocks, and nothing of models or decoding.
//
// Invariants:
//  - A sequence is either running, with a batch slot and room in the cache, or waiting, with neither.
//  - Older sequences go first, and only a younger one is preempted to make room. The cache holds any one
//    sequence, so the oldest always advances and none starves.
//  - A sequence is admitted only if the forecast has room for it to grow, perhaps on a hope that outputs
//    are short, or if no other is running.
//  - Each position from next_output on is output exactly once, however often its sequence is preempted.
//  - No step writes a page that two sequences hold.
//  - Guesses take only what a planned step leaves over, and only while the cache has room for all running
//    sequences at their longest. Nothing is preempted while guesses are out.
class Scheduler {
 public:
  struct Remove {
    Scheduler* scheduler;
    void operator()(Sequence* sequence) const;
  };
  // Dropping it frees the sequence's batch slot and cache at once.
  using Handle = std::unique_ptr<Sequence, Remove>;

  // The token that one row of a step's logits follows. It holds no pointer to the sequence, since that may
  // end before the row is used.
  struct Output {
    uint64_t request_id = 0;
    int32_t index = 0;
    int32_t position = 0;
  };

  explicit Scheduler(const SchedulerOptions& options);

  // Logits are wanted from position `first_output` on. `output` guides admission, and nothing breaks if it
  // is wrong. `batch_slots` above 1 reserves slots for the beams
  // that will fork from it.
  Handle add(SharedVector<int32_t> tokens, uint64_t request_id, int32_t first_output,
             OutputBounds output = {}, int32_t batch_slots = 1);
  // A copy that shares the parent's cache. The parent must have no work.
  Handle fork(Sequence& parent);

  // Fills in the copies and the batch, which is empty if nothing can run. `results_pending` says that a step
  // in flight may yet give running sequences work or end them.
  void plan(bool results_pending, ForwardOrder& order, std::vector<Output>& outputs);
  // Those of the planned step whose runs end in a generated token, and so could go on with guesses.
  std::span<Sequence* const> decoding() const { return decoding_; }
  int64_t spare_rows() const;  // How many more that step could have, each with logits.
  // Adds their Sequence::guesses to that step, each with a row of logits, after cutting them to what fits.
  // Returns how many that is.
  int64_t add_guesses(ForwardOrder& order);
  // For every sequence that ran guesses, before it is given more work: the first `accepted` are its next
  // tokens.
  void settle(Sequence& sequence, int32_t accepted);
  // In place of settle(), if guesses may have spoilt its cache: it is computed again, up to its last logits.
  void start_over(Sequence& sequence);

  const SchedulerOptions& options() const { return options_; }
  int64_t waiting() const { return std::ssize(waiting_); }
  int64_t reused_tokens() const { return reused_tokens_; }
  int64_t preemptions() const { return preemptions_; }
  int32_t blocks_in_use() const { return cache_.blocks_in_use(); }

 private:
  void start(Sequence& sequence);
  void stop(Sequence& sequence);
  void preempt_youngest();
  bool has_turned_long(const Sequence& sequence) const;
  void restart_long_sequences();
  bool plan_running();
  void plan_waiting();
  void note_output(const Sequence& sequence);
  void forecast_running(std::optional<int32_t> hope = {});
  void for_each_running(const std::function<void(const Forecast::Entry&)>& visit) const;
  Forecast::Entry entry_of_running(std::span<Sequence* const> beams) const;
  Forecast::Entry entry_of_waiting(const Sequence& sequence, int32_t reusable) const;
  bool may_hope_to_fill_batch();
  bool has_room_to_grow(const Sequence& sequence, int32_t reusable);
  bool awaits_shared_prefix(const Sequence& sequence, int32_t reusable) const;
  bool step_has_room_for(const Sequence& sequence) const;
  void add_run(Sequence& sequence);
  PerCache<int64_t> blocks_to_come();
  int64_t fit_guesses();
  void lay_out_with_guesses();

  SchedulerOptions options_;
  SequenceCache cache_;
  OutputLengths lengths_;
  Forecast forecast_;
  std::vector<Sequence*> running_;  // Oldest first.
  std::set<Sequence*, Sequence::Older> waiting_;
  int64_t batch_slots_taken_ = 0;
  bool batch_closed_ = false;   // With fixed batches: admit nobody until all have ended.
  bool short_of_room_ = false;  // Whether the forecast has refused a sequence since the queue was last empty.
  uint64_t next_serial_ = 0;
  int64_t reused_tokens_ = 0;
  int64_t preemptions_ = 0;
  int64_t unsettled_ = 0;  // Sequences whose guesses are out.

  // The step being planned.
  Batch* batch_ = nullptr;
  std::vector<Output>* outputs_ = nullptr;
  int64_t most_runs_ = 0;
  std::vector<Sequence*> planned_;  // One for each run.
  std::vector<Sequence*> decoding_;
};

}  // namespace lockstep
