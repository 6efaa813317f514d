#include "engine/decoding/hypothesis.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

Penalties penalties_of(const DecodingContext& context, const Decoding& d) {
  return {.repetition = d.repetition_penalty,
          .occurrence = context.rules != nullptr ? context.rules->occurrence_penalty() : 0,
          .presence = d.presence_penalty,
          .frequency = d.frequency_penalty};
}

bool contains(const Tokens& tokens, int32_t token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

LogitEdit ban(int32_t token) { return {token, 1, -INFINITY}; }

void allow(int32_t token, std::span<uint32_t> mask) { mask[token / 32] |= 1U << token % 32; }

// Leaves one edit per token from `first` on, in ascending order. None has a penalty yet.
void merge_edits(std::vector<LogitEdit>& edits, size_t first) {
  const auto begin = edits.begin() + first;
  if (!std::ranges::is_sorted(begin, edits.end(), {}, &LogitEdit::token)) {
    std::ranges::stable_sort(begin, edits.end(), {}, &LogitEdit::token);
  }
  size_t kept = first;
  for (size_t i = first; i < edits.size(); ++i) {
    if (kept > first && edits[kept - 1].token == edits[i].token) {
      edits[kept - 1].bias += edits[i].bias;
    } else {
      edits[kept++] = edits[i];
    }
  }
  edits.resize(kept);
}

}  // namespace

bool ends_with(const History& history, std::span<const int32_t> phrase) {
  int64_t position = history.size() - std::ssize(phrase);
  if (position < 0) return false;
  return std::ranges::all_of(phrase, [&](int32_t token) { return history[position++] == token; });
}

Hypothesis::Hypothesis(const DecodingContext& context, const Request& request)
    : context_(&context),
      request_(&request),
      counts_(penalties_of(context, request.decoding), request.prompt),
      finished_(request.decoding.max_tokens == 0) {
  const Decoding& d = request.decoding;
  history_.append(request.prompt);
  if (d.no_repeat_ngram_size > 0) {
    ngrams_.emplace(d.no_repeat_ngram_size, history_.size() + d.max_tokens).catch_up(history_);
  }
  if (d.grammar.constrains()) {
    grammar_.emplace(*context.grammars->get(d.grammar));
    stopped_ = grammar_has_ended();
    finished_ = finished_ || stopped_;
  }
}

void Hypothesis::add_edits(bool has_table, std::vector<LogitEdit>& edits) const {
  const Decoding& d = request_->decoding;
  const size_t first = edits.size();
  for (const auto& [token, bias] : d.logit_bias) edits.push_back({token, 1, bias});
  for (const std::span phrase : d.bad_phrases) {
    if (ends_with(history_, phrase.first(phrase.size() - 1))) edits.push_back(ban(phrase.back()));
  }
  if (ngrams_) {
    for (const int32_t token : ngrams_->followers(history_)) edits.push_back(ban(token));
  }
  if (length() < d.min_tokens) {
    for (const int32_t token : d.stop_token_ids) edits.push_back(ban(token));
    for (const int32_t token : context_->end_tokens) {
      if (!d.ignore_eos && token >= 0 && token < context_->vocab) edits.push_back(ban(token));
    }
  }
  if (has_table) {
    // An edit of its own gets the token's present count, in place of the table's.
    for (int32_t back = 1; back <= guessed_; ++back) edits.push_back({history_[history_.size() - back]});
  }
  merge_edits(edits, first);
  counts_.penalize(has_table, edits, first);
}

void Hypothesis::fill_mask(std::span<uint32_t> mask) const {
  const Decoding& d = request_->decoding;
  std::ranges::fill(mask, UINT32_MAX);
  if (grammar_) {
    grammar_->fill_mask(mask);
    for (const Tokens* ends : {&context_->end_tokens, &d.stop_token_ids}) {
      for (const int32_t token : *ends) {
        if (token >= 0 && token < context_->vocab && is_stop_token(token)) allow(token, mask);
      }
    }
  }
  if (d.allowed_tokens.empty()) return;
  std::vector<uint32_t> listed(mask.size());
  for (const int32_t token : d.allowed_tokens) allow(token, listed);
  std::ranges::transform(mask, listed, mask.begin(), std::bit_and());
}

// With nothing left to write, a step for an end token would be wasted.
bool Hypothesis::grammar_has_ended() const {
  if (!grammar_ || !grammar_->complete()) return false;
  std::vector<uint32_t> mask(mask_words(context_->vocab));
  grammar_->fill_mask(mask);
  return std::ranges::all_of(mask, [](uint32_t word) { return word == 0; });
}

bool Hypothesis::shows_in_text(int32_t token, bool ends_output) const {
  const Decoding& d = request_->decoding;
  if (context_->tokenizer == nullptr || (ends_output && !d.include_stop)) return false;
  return !context_->tokenizer->is_special(token) || !d.skip_special_tokens.value_or(ends_output);
}

// Until a grammar is complete, such a token is ordinary text, so that the output cannot end invalid.
bool Hypothesis::is_stop_token(int32_t token) const {
  if (grammar_ && !grammar_->complete()) return false;
  const Decoding& d = request_->decoding;
  return contains(d.stop_token_ids, token) || (!d.ignore_eos && contains(context_->end_tokens, token));
}

std::string Hypothesis::text_from(int64_t begin) const {
  std::string text;
  text_.copy_to(text, begin, text_.size());
  return text;
}

// Cuts the text at the stop string that begins first, if there is one. The text before byte `unsearched`
// is known to hold none, though one may begin there.
bool Hypothesis::cut_at_stop_string(int64_t unsearched) {
  int64_t cut = text_.size();
  int64_t stop_length = 0;
  for (const std::string& stop : request_->decoding.stop) {
    const int64_t begin = std::max<int64_t>(0, unsearched - (std::ssize(stop) - 1));
    const size_t found = text_from(begin).find(stop);
    if (found == std::string::npos || begin + found >= cut) continue;
    cut = begin + found;
    stop_length = std::ssize(stop);
  }
  if (cut == text_.size()) return false;
  text_.truncate(request_->decoding.include_stop ? cut + stop_length : cut);
  return true;
}

void Hypothesis::append(const Candidate& chosen, std::span<const Candidate> alternatives) {
  const Decoding& d = request_->decoding;
  history_.push_back(chosen.token);
  if (ngrams_) ngrams_->catch_up(history_);
  if (d.logprobs) scores_.push_back({chosen.logprob, {alternatives.begin(), alternatives.end()}});
  counts_.add_generated(chosen.token);

  const bool end_token = is_stop_token(chosen.token);
  bool cut = false;
  if (shows_in_text(chosen.token, end_token)) {
    const int64_t searched = text_.size();
    std::string characters;
    utf8_.append(context_->tokenizer->bytes_of(chosen.token), characters);
    text_.append(characters);
    cut = length() >= d.min_tokens && cut_at_stop_string(searched);
  }
  if (grammar_ && !end_token) grammar_->accept(chosen.token);
  stopped_ = end_token || cut || grammar_has_ended() ||
             (context_->rules != nullptr && context_->rules->stops(history_));
  finished_ = stopped_ || length() == d.max_tokens;
  if (finished_) counts_ = {};  // It is kept until all of its request's samples have ended.
  if (finished_ && !cut) {
    std::string held_back;
    utf8_.finish(held_back);
    text_.append(held_back);
  }
}

void Hypothesis::append_guess(int32_t token) {
  append({token}, {});
  ++guessed_;
}

std::string Hypothesis::final_text_from(int64_t begin) const {
  std::string text = text_from(begin);
  if (finished_) return text;
  size_t held = 0;
  for (const std::string_view stop : request_->decoding.stop) {
    for (size_t size = std::min(stop.size() - 1, text.size()); size > held; --size) {
      if (text.ends_with(stop.substr(0, size))) held = size;
    }
  }
  text.resize(text.size() - held);
  return text;
}

Completion Hypothesis::completion() const {
  Completion completion{.text = text_from(0),
                        .finish_reason = stopped_ ? FinishReason::Stop : FinishReason::Length};
  history_.copy_to(completion.tokens, std::ssize(request_->prompt), history_.size());
  scores_.copy_to(completion.scores, 0, scores_.size());
  return completion;
}

}  // namespace lockstep
