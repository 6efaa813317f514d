#include "engine/decoding/generation.h"

#include <algorithm>

namespace lockstep {
namespace {

std::string nothing_allowed(const Decoding& d) {
  if (d.grammar.constrains())
    return "the grammar allows no next token that this vocabulary has and the other fields leave";
  return std::string(d.allowed_tokens.empty() ? "" : "allowed_token_ids, ") +
         "bad_words, no_repeat_ngram_size and min_tokens together ban every token";
}

// An output's last token is never computed. Grammars and extra rules do not wait for min_tokens.
OutputBounds output_bounds(const Decoding& d, const DecodingContext& context) {
  const bool ends_at_will = d.grammar.constrains() || context.rules != nullptr;
  const bool has_stops =
      !d.stop.empty() || !d.stop_token_ids.empty() || (!d.ignore_eos && !context.end_tokens.empty());
  const int64_t most = d.max_tokens - 1;
  const int64_t fewest = ends_at_will ? 0 : std::min(has_stops ? d.min_tokens : most, most);
  return {static_cast<int32_t>(fewest), static_cast<int32_t>(most)};
}

}  // namespace

std::unique_ptr<Generation> Generation::start(const Setting& setting, Request request, OnText on_text) {
  // With no token to generate, by max_tokens or by its grammar, there is nothing to search.
  if (request.decoding.beam_width > 1 && !Hypothesis(setting.context, request).finished()) {
    return start_beam_search(setting, std::move(request));
  }
  return start_sampling(setting, std::move(request), std::move(on_text));
}

Generation::Generation(const Setting& setting, Request request)
    : setting_(setting), request_(std::move(request)), start_(setting_.context, request_) {
  if (start_.finished() && decoding().prompt_logprobs &&
      std::ssize(request_.prompt) > request_.first_scored) {
    SharedVector<int32_t> scored = start_.history();
    scored.truncate(scored.size() - 1);
    scorer_ = setting_.scheduler.add(std::move(scored), setting_.id,
                                     static_cast<int32_t>(request_.first_scored - 1));
  }
}

Scheduler::Handle Generation::add_sequence(int32_t index, int32_t batch_slots) {
  const bool scores = index == 0 && decoding().prompt_logprobs;
  const auto first_output =
      static_cast<int32_t>(scores ? request_.first_scored : std::ssize(request_.prompt)) - 1;
  Scheduler::Handle sequence = setting_.scheduler.add(
      start_.history(), setting_.id, first_output, output_bounds(decoding(), setting_.context), batch_slots);
  sequence->index = index;
  return sequence;
}

int32_t Generation::add_mask(const Hypothesis& hypothesis, const SampleOwner& owner,
                             std::vector<uint32_t>& masks) {
  const size_t first = masks.size();
  masks.resize(first + mask_words(setting_.context.vocab));
  try {
    if (result_.error.empty()) hypothesis.fill_mask(std::span(masks).subspan(first));
  } catch (const GrammarError& error) {
    if (owner.guesses_before > 0) throw;
    result_.error = error.what();  // The request ends when this sample's answer comes.
  }
  return static_cast<int32_t>(first);
}

void Generation::add_sample_request(SampleRequest request, const SampleOwner& owner, const Hypothesis* edited,
                                    StepSamples& step) {
  std::vector<LogitEdit>& edits = step.batch.edits;
  request.first_edit = static_cast<int32_t>(edits.size());
  if (edited != nullptr) edited->add_edits(request.table != kNoTable, edits);
  request.edit_count = static_cast<int32_t>(edits.size()) - request.first_edit;
  if (edited != nullptr && edited->has_mask()) request.mask = add_mask(*edited, owner, step.batch.masks);
  step.batch.requests.push_back(request);
  step.owners.push_back(owner);
}

int32_t Generation::alternative_count(int64_t wanted) const {
  return std::min(wanted, setting_.context.vocab);
}

void Generation::request_samples(const Scheduler::Output& output, int32_t row, StepSamples& step) {
  if (output.position + 1 >= std::ssize(request_.prompt)) return request_next(output, row, step);
  add_sample_request({.kind = SampleKind::Score,
                      .row = row,
                      .token = request_.prompt[output.position + 1],
                      .alternatives = alternative_count(*decoding().prompt_logprobs)},
                     {output.request_id, output.index, SampleOwner::Purpose::PromptScore}, nullptr, step);
}

void Generation::answer(const SampleOwner& owner, const Candidate& result,
                        std::span<const Candidate> alternatives) {
  if (!result_.error.empty()) return;
  if (result.token == kNonFiniteLogits) {
    if (retry_without_guesses(owner)) return;
    result_.error =
        "the model gave logits that are not finite. In fp16 an activation may have passed 65504: try --dtype "
        "bf16 --kv-dtype bf16, or --dtype fp32. Otherwise check the checkpoint's weights";
  } else if (owner.purpose == SampleOwner::Purpose::PromptScore) {
    result_.prompt_scores.push_back({result.logprob, {alternatives.begin(), alternatives.end()}});
  } else if (result.token == kAllBanned && decoding().beam_width == 1) {
    result_.error = nothing_allowed(decoding());
  } else {
    try {
      answer_next(owner, result, alternatives);
    } catch (const GrammarError& error) {
      result_.error = error.what();
    }
  }
}

bool Generation::done() const {
  const bool scored =
      !decoding().prompt_logprobs ||
      request_.first_scored + std::ssize(result_.prompt_scores) == std::ssize(request_.prompt);
  return !result_.error.empty() || (scored && unfinished_sequences() == 0);
}

Result Generation::take_result() {
  if (!result_.error.empty()) return {.error = result_.error};
  result_.completions = take_completions();
  if (result_.completions.empty())
    return {.error = nothing_allowed(decoding())};  // Every beam met a dead end.
  return std::move(result_);
}

}  // namespace lockstep
