// The part of the Scheduler that lengthens a planned step's runs by guessed tokens.
#include <algorithm>
#include <utility>

#include "engine/scheduling/scheduler.h"

namespace lockstep {

int64_t Scheduler::spare_rows() const {
  const StepLimits& limits = options_.limits;
  return std::min(limits.rows - std::ssize(batch_->tokens), limits.outputs - std::ssize(*outputs_));
}

int64_t Scheduler::add_guesses(ForwardOrder& order) {
  const int64_t count = fit_guesses();
  if (count == 0) return 0;
  lay_out_with_guesses();
  order.copies.insert(order.copies.end(), cache_.copies().begin(), cache_.copies().end());
  cache_.copies().clear();
  return count;
}

void Scheduler::settle(Sequence& sequence, int32_t accepted) {
  cache_.settle(sequence, accepted);
  sequence.next_output += accepted;
  sequence.guesses.clear();
  --unsettled_;
}

void Scheduler::start_over(Sequence& sequence) {
  stop(sequence);
  sequence.next_output = sequence.length() - 1;
  waiting_.insert(&sequence);
}

// Right guesses bring a sequence's growth forward, which would upset a forecast that counts on others to end
// first. So all that the running sequences may come to need is set aside, whenever they will need it.
PerCache<int64_t> Scheduler::blocks_to_come() {
  PerCache<int64_t> blocks;
  forecast_.clear();
  for_each_running([&](const Forecast::Entry& entry) {
    for (const CacheKind kind : {CacheKind::Pages, CacheKind::Window})
      blocks[kind] += forecast_.pages_to_come(entry, kind);
  });
  // A state slot for each free batch slot, and one for a snapshot.
  blocks[CacheKind::Slots] =
      options_.limits.runs - std::ssize(running_) + (options_.cache.prefix_reuse ? 1 : 0);
  return blocks;
}

int64_t Scheduler::fit_guesses() {
  const StepLimits& limits = options_.limits;
  const PerCache<int64_t> reserved = blocks_to_come();
  int64_t page_groups = 0;
  for (const CacheKind kind : {CacheKind::Pages, CacheKind::Window})
    page_groups += options_.cache.groups[kind].blocks > 0 ? 1 : 0;
  // How many more pages the batch can list, in each group.
  int64_t listable =
      page_groups > 0 ? (limits.page_entries - std::ssize(batch_->pages)) / page_groups : INT32_MAX;

  int64_t added = 0;
  for (Sequence* sequence : decoding_) {
    if (sequence->guesses.empty()) continue;
    const int64_t length = sequence->length();
    const int64_t pages = ceil_div(length, kPageTokens);
    int64_t count =
        std::min({std::ssize(sequence->guesses), spare_rows() - added,
                  (pages + listable) * kPageTokens - length, cache_.room_for_guesses(*sequence, reserved)});
    if (options_.short_length > 0 && !sequence->is_long)
      count = std::min(count, options_.short_length - length);
    sequence->guesses.resize(count);
    if (count == 0) continue;
    cache_.prepare_guesses(*sequence);
    ++unsettled_;
    listable -= ceil_div(length + count, kPageTokens) - pages;
    added += count;
  }
  return added;
}

void Scheduler::lay_out_with_guesses() {
  const Batch plain = std::exchange(*batch_, {});
  const std::vector<Output> plain_outputs = std::exchange(*outputs_, {});
  size_t output = 0;
  for (size_t i = 0; i < planned_.size(); ++i) {
    Sequence& sequence = *planned_[i];
    Run run = plain.runs[i];
    const int32_t end = run.first_row + run.length;
    const int32_t shift = static_cast<int32_t>(batch_->tokens.size()) - run.first_row;
    batch_->tokens.insert(batch_->tokens.end(), plain.tokens.begin() + run.first_row,
                          plain.tokens.begin() + end);
    for (; output < plain_outputs.size() && plain.output_rows[output] < end; ++output) {
      batch_->output_rows.push_back(plain.output_rows[output] + shift);
      outputs_->push_back(plain_outputs[output]);
    }
    for (const int32_t token : sequence.guesses) {
      batch_->output_rows.push_back(static_cast<int32_t>(batch_->tokens.size()));
      batch_->tokens.push_back(token);
      outputs_->push_back({sequence.request_id, sequence.index, run.position + run.length++});
    }
    run.first_row += shift;
    cache_.locate(sequence, run, *batch_);
    batch_->runs.push_back(run);
  }
}

}  // namespace lockstep
