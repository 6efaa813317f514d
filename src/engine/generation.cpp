#include "engine/generation.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr const char* kNothingAllowed =
    "bad_words, no_repeat_ngram_size and min_tokens together ban every token";

}  // namespace

std::unique_ptr<Generation> Generation::start(const Setting& setting, Request request, OnText on_text) {
  if (request.decoding.beam_width > 1 && request.decoding.max_tokens > 0) {
    return start_beam_search(setting, std::move(request));
  }
  return start_sampling(setting, std::move(request), std::move(on_text));
}

Generation::Generation(const Setting& setting, Request request)
    : setting_(setting), request_(std::move(request)), start_(setting_.context, request_) {
  if (decoding().max_tokens == 0 && decoding().prompt_logprobs && request_.prompt.size() > 1) {
    SharedVector<int32_t> scored = start_.history();
    scored.truncate(scored.size() - 1);
    scorer_ = setting_.scheduler.add(std::move(scored), setting_.id, 0);
  }
}

Scheduler::Handle Generation::add_sequence(int32_t lane, int32_t seats) {
  const int32_t first_output = lane == 0 && decoding().prompt_logprobs ? 0 : request_.prompt.size() - 1;
  Scheduler::Handle sequence = setting_.scheduler.add(start_.history(), setting_.id, first_output, seats);
  sequence->lane = lane;
  return sequence;
}

void Generation::add_choice(Choice choice, const Hypothesis& hypothesis, int64_t index, Choices& choices) {
  choice.first_edit = static_cast<int32_t>(choices.edits.size());
  hypothesis.add_edits(index, choices.edits);
  choice.edit_count = static_cast<int32_t>(choices.edits.size()) - choice.first_edit;
  choices.choices.push_back(choice);
}

int32_t Generation::alternative_count(int64_t wanted) const {
  return std::min(wanted, setting_.context.vocab);
}

bool Generation::ask(const Scheduler::Output& output, int32_t row, bool may_chain, Choices& choices,
                     std::vector<Ticket>& tickets) {
  if (output.position + 1 >= std::ssize(request_.prompt)) {
    return ask_next(*output.sequence, row, may_chain, choices, tickets);
  }
  choices.choices.push_back({.kind = ChoiceKind::Score,
                             .row = row,
                             .token = request_.prompt[output.position + 1],
                             .alternatives = alternative_count(*decoding().prompt_logprobs)});
  tickets.push_back({Ticket::Purpose::PromptScore});
  return true;
}

void Generation::answer(const Ticket& ticket, const Candidate& result,
                        std::span<const Candidate> alternatives) {
  if (result.token == kNonFiniteLogits) {
    result_.error =
        "the model gave logits that are not finite. In fp16 an activation may have passed 65504: try --dtype "
        "bf16 --kv-dtype bf16, or --dtype fp32. Otherwise check the checkpoint's weights";
  } else if (ticket.purpose == Ticket::Purpose::PromptScore) {
    result_.prompt_scores.push_back({result.logprob, {alternatives.begin(), alternatives.end()}});
  } else if (result.token == kAllBanned && decoding().beam_width == 1) {
    result_.error = kNothingAllowed;
  } else {
    answer_next(ticket, result, alternatives);
  }
}

bool Generation::done() const {
  const bool scored =
      !decoding().prompt_logprobs || result_.prompt_scores.size() + 1 == request_.prompt.size();
  return !result_.error.empty() || (scored && unfinished_sequences() == 0);
}

Result Generation::take_result() {
  if (!result_.error.empty()) return {.error = result_.error};
  result_.completions = take_completions();
  if (result_.completions.empty()) return {.error = kNothingAllowed};  // Every beam met a dead end.
  return std::move(result_);
}

}  // namespace lockstep
