#include "engine/scheduling/scheduler.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/units.h"

namespace lockstep {
namespace {

// Until outputs have ended, caution can hold most of a batch back for a whole wave. So the batch is filled if
// the cache has room for outputs of these lengths. If the hope is wrong, those that outgrow the cache are
// computed twice. That risk is most worth taking in a job of one wave, whose steps caution would double.
constexpr int32_t kHopeForWholeQueue = 256;
constexpr int32_t kHopeForLongQueue = 2048;
// With recurrent state a run grows with each wrong guess, until it runs without any.
constexpr int32_t kLongestRunBeforeGuesses = 32;

}  // namespace

Scheduler::Scheduler(const SchedulerOptions& options)
    : options_(options), cache_(options.cache), forecast_(options.cache, options.limits.rows, lengths_) {}

void Scheduler::Remove::operator()(Sequence* sequence) const {
  const std::unique_ptr<Sequence> owned(sequence);
  // Beams come and go, so a search's output ends with the last of them.
  if (const Growth& growth = *sequence->growth; sequence->growth.use_count() == 1) {
    scheduler->note_output(*sequence);
    if (growth.could_stop_early()) scheduler->lengths_.note_stop(growth.noted);
  }
  if (sequence->running) {
    scheduler->cache_.publish_prefixes(*sequence);  // It may end in the very step that ran its prompt.
    scheduler->stop(*sequence);
  } else {
    scheduler->waiting_.erase(sequence);
  }
}

Scheduler::Handle Scheduler::add(SharedVector<int32_t> tokens, uint64_t request_id, int32_t first_output,
                                 OutputBounds output, int32_t batch_slots) {
  Handle sequence(
      new Sequence{.tokens = std::move(tokens),
                   .request_id = request_id,
                   .serial = next_serial_++,
                   .next_output = first_output,
                   .batch_slots = static_cast<int32_t>(std::min<int64_t>(batch_slots, options_.limits.runs))},
      {this});
  sequence->growth = std::make_shared<Growth>(Growth{sequence->length(), output});
  sequence->is_long = has_turned_long(*sequence);
  cache_.add_prompt(*sequence);
  waiting_.insert(sequence.get());
  return sequence;
}

Scheduler::Handle Scheduler::fork(Sequence& parent) {
  Handle child(new Sequence{.tokens = parent.tokens,
                            .request_id = parent.request_id,
                            .serial = next_serial_++,
                            .next_output = parent.next_output,
                            .is_long = parent.is_long,
                            .prefixes = parent.prefixes,
                            .growth = parent.growth},
               {this});
  if (parent.batch_slots > 1) {
    --parent.batch_slots;
    if (parent.running) --batch_slots_taken_;
  }
  if (!parent.running || batch_slots_taken_ == options_.limits.runs) {
    waiting_.insert(child.get());
    return child;
  }
  cache_.fork(parent, *child);
  start(*child);
  return child;
}

void Scheduler::start(Sequence& sequence) {
  sequence.running = true;
  batch_slots_taken_ += sequence.batch_slots;
  running_.insert(std::ranges::upper_bound(running_, &sequence, Sequence::Older()), &sequence);
}

void Scheduler::stop(Sequence& sequence) {
  if (!sequence.guesses.empty()) settle(sequence, 0);
  sequence.running = false;
  batch_slots_taken_ -= sequence.batch_slots;
  running_.erase(std::ranges::lower_bound(running_, &sequence, Sequence::Older()));
  cache_.release(sequence);
  batch_closed_ = options_.fixed_batches && !running_.empty();
}

void Scheduler::preempt_youngest() {
  Sequence* youngest = running_.back();
  stop(*youngest);
  waiting_.insert(youngest);
  ++preemptions_;
}

bool Scheduler::has_turned_long(const Sequence& sequence) const {
  return options_.short_length > 0 && !sequence.is_long && sequence.length() > options_.short_length &&
         sequence.has_work();
}

// Nothing that such a sequence has cached holds any more. It drops its prefixes too, which name short ones.
void Scheduler::restart_long_sequences() {
  if (options_.short_length == 0) return;
  for (Sequence* sequence : std::vector(running_)) {
    if (!has_turned_long(*sequence)) continue;
    stop(*sequence);
    waiting_.insert(sequence);
  }
  for (Sequence* sequence : waiting_) {
    if (!has_turned_long(*sequence)) continue;
    sequence->is_long = true;
    sequence->prefixes.clear();
  }
}

void Scheduler::plan(bool results_pending, ForwardOrder& order, std::vector<Output>& outputs) {
  batch_ = &order.batch;
  outputs_ = &outputs;
  batch_->tokens.clear();
  batch_->runs.clear();
  batch_->pages.clear();
  batch_->output_rows.clear();
  outputs.clear();
  order.copies.clear();
  planned_.clear();
  decoding_.clear();
  most_runs_ = ceil_div(std::min<int64_t>(options_.limits.runs, running_.size() + waiting_.size()),
                        options_.micro_batches);

  for (Sequence* sequence : running_) {
    if (!sequence->guesses.empty()) continue;  // It may yet have to go back to the start of its run.
    sequence->computed_before_step = sequence->computed;
    cache_.publish_prefixes(*sequence);
    cache_.drop_unneeded(*sequence);
    note_output(*sequence);
  }
  restart_long_sequences();
  if (plan_running()) {
    plan_waiting();
  } else {
    decoding_.clear();  // More guesses would prolong the wait.
  }
  // A beam search advances only when all its beams have run. If every running sequence waits for a beam that
  // cannot be admitted, preempt until one can.
  while (batch_->runs.empty() && !results_pending && !running_.empty() &&
         std::ranges::any_of(waiting_, &Sequence::has_work)) {
    preempt_youngest();
    plan_waiting();
  }
  if (!batch_->runs.empty()) std::swap(order.copies, cache_.copies());
}

// Returns false if a sequence must wait for the blocks of guesses that are out.
bool Scheduler::plan_running() {
  // Preempting takes from the back, so it never undoes a run of this step.
  for (size_t i = 0; i < running_.size(); ++i) {
    Sequence& sequence = *running_[i];
    if (!sequence.has_work()) continue;
    if (!step_has_room_for(sequence)) break;
    while (sequence.running && !cache_.make_room(sequence)) {
      if (unsettled_ > 0) return false;
      preempt_youngest();
    }
    if (sequence.running) add_run(sequence);
  }
  return true;
}

void Scheduler::plan_waiting() {
  if (waiting_.empty()) short_of_room_ = false;
  bool has_forecast = false;  // Most steps of a full batch need none.
  bool fills_batch = false;
  for (auto next = waiting_.begin(); next != waiting_.end() && !batch_closed_;) {
    Sequence& sequence = **next++;
    if (!sequence.has_work()) continue;
    if (batch_slots_taken_ + sequence.batch_slots > options_.limits.runs || !step_has_room_for(sequence))
      return;
    const int32_t reusable = cache_.reusable(sequence);
    if (awaits_shared_prefix(sequence, reusable)) continue;
    if (!std::exchange(has_forecast, true)) {
      lengths_.estimate();
      fills_batch = may_hope_to_fill_batch();
      if (!fills_batch) forecast_running();
    }
    if (fills_batch ? !cache_.can_admit(sequence, reusable) : !has_room_to_grow(sequence, reusable)) return;
    cache_.admit(sequence, reusable);
    reused_tokens_ += sequence.computed;
    waiting_.erase(&sequence);
    start(sequence);
    add_run(sequence);
    if (!fills_batch) forecast_.add(entry_of_running(std::array{&sequence}));
  }
}

void Scheduler::note_output(const Sequence& sequence) {
  Growth& growth = *sequence.growth;
  while (growth.noted < sequence.length() - growth.prompt) {
    ++growth.noted;
    if (growth.could_stop_early()) lengths_.note_token(growth.noted);
  }
}

void Scheduler::forecast_running(std::optional<int32_t> hope) {
  forecast_.clear(hope);
  for_each_running([&](const Forecast::Entry& entry) { forecast_.add(entry); });
}

void Scheduler::for_each_running(const std::function<void(const Forecast::Entry&)>& visit) const {
  // The beams of a search are neighbours, being of one request.
  for (auto first = running_.begin(); first != running_.end();) {
    const auto end = std::find_if(first, running_.end(),
                                  [&](const Sequence* other) { return other->growth != (*first)->growth; });
    visit(entry_of_running({first, end}));
    first = end;
  }
}

Forecast::Entry Scheduler::entry_of_running(std::span<Sequence* const> beams) const {
  const Sequence& first = *beams[0];
  return {first, first.length() - first.computed_before_step, cache_.claims_of_running(beams)};
}

Forecast::Entry Scheduler::entry_of_waiting(const Sequence& sequence, int32_t reusable) const {
  return {sequence, sequence.length() - reused_length(sequence, reusable),
          cache_.claims_of_waiting(sequence, reusable)};
}

// Whether a hopeful forecast has room for all the waiting sequences that the batch has slots for. Starting
// only some of them would take the risk, and still leave a second wave.
bool Scheduler::may_hope_to_fill_batch() {
  int64_t free_slots = options_.limits.runs - batch_slots_taken_;
  int64_t wanted_slots = 0;
  for (const Sequence* sequence : waiting_) {
    wanted_slots += sequence->batch_slots;
    if (wanted_slots > free_slots) break;
  }
  const int32_t hope = wanted_slots <= free_slots ? kHopeForWholeQueue : kHopeForLongQueue;
  if (!forecast_.is_hopeful(hope)) return false;
  forecast_running(hope);
  for (const Sequence* sequence : waiting_) {
    free_slots -= sequence->batch_slots;
    if (free_slots < 0) break;
    const Forecast::Entry entry = entry_of_waiting(*sequence, cache_.reusable(*sequence));
    if (!forecast_.has_room_for(entry, cache_.blocks_available())) return false;
    forecast_.add(entry);
  }
  return true;
}

bool Scheduler::has_room_to_grow(const Sequence& sequence, int32_t reusable) {
  if (running_.empty()) return cache_.can_admit(sequence, reusable);
  const Forecast::Entry entry = entry_of_waiting(sequence, reusable);
  if (!cache_.can_admit(sequence, reusable) || !forecast_.has_room_for(entry, cache_.blocks_available())) {
    short_of_room_ = true;
    return false;
  }
  // A job's first sequences start at once, since it may have no more, and nothing is known of their outputs.
  if (!short_of_room_ || options_.fixed_batches) return true;
  const int64_t rivals =
      std::min<int64_t>(options_.limits.runs / sequence.batch_slots, running_.size() + waiting_.size());
  return !forecast_.ends_in_a_crowd(entry, rivals);
}

// Whether a running sequence is about to compute more of this one's prompt than the cache has. If so, waiting
// for it is cheaper than computing the same tokens twice.
bool Scheduler::awaits_shared_prefix(const Sequence& sequence, int32_t reusable) const {
  const int32_t skippable = skippable_prefixes(sequence);
  if (reusable == skippable) return false;
  return std::ranges::any_of(running_, [&](const Sequence* other) {
    if (other->prefixes.empty() || other->prefixes.back().length <= other->computed_before_step) return false;
    const int32_t most = std::min<int32_t>(skippable, other->prefixes.size());
    int32_t common = reusable;
    while (common < most && other->prefixes[common].key == sequence.prefixes[common].key) ++common;
    return common > reusable && other->prefixes[common - 1].length > other->computed_before_step;
  });
}

bool Scheduler::step_has_room_for(const Sequence& sequence) const {
  const StepLimits& limits = options_.limits;
  return std::ssize(batch_->runs) < most_runs_ && std::ssize(batch_->tokens) < limits.rows &&
         std::ssize(*outputs_) < limits.outputs &&
         std::ssize(batch_->pages) + cache_.page_entries(sequence) <= limits.page_entries;
}

void Scheduler::add_run(Sequence& sequence) {
  const StepLimits& limits = options_.limits;
  const auto first_row = static_cast<int32_t>(batch_->tokens.size());
  const int32_t begin = sequence.computed;
  const auto end = static_cast<int32_t>(
      std::min<int64_t>({cache_.run_limit(sequence), begin + limits.rows - first_row,
                         sequence.next_output + limits.outputs - std::ssize(*outputs_)}));
  Run& run = batch_->runs.emplace_back(Run{
      .first_row = first_row, .length = end - begin, .position = begin, .is_long = sequence.is_long ? 1 : 0});
  sequence.tokens.copy_to(batch_->tokens, begin, end);
  cache_.locate(sequence, run, *batch_);
  for (int32_t& position = sequence.next_output; position < end; ++position) {
    batch_->output_rows.push_back(first_row + position - begin);
    outputs_->push_back({sequence.request_id, sequence.index, position});
  }
  sequence.computed = end;
  planned_.push_back(&sequence);
  if (begin >= sequence.growth->prompt && end == sequence.length() && end - begin <= kLongestRunBeforeGuesses)
    decoding_.push_back(&sequence);
}

}  // namespace lockstep
