#pragma once

#include <span>

#include "engine/ngram_index.h"
#include "engine/request.h"
#include "engine/shared_vector.h"
#include "text/tokenizer.h"

namespace lockstep {

// What decoding needs to know of the model.
struct DecodingContext {
  int64_t vocab = 0;
  Tokens end_tokens;
  const Tokenizer* tokenizer = nullptr;
};

// One continuation of a prompt as it grows: what may come next, and whether it has ended. Copies share the
// request and the context, which must outlive them. A copy costs no more for a longer continuation.
class Hypothesis {
 public:
  Hypothesis(const DecodingContext& context, const Request& request);

  // Whether the edits for a token depend on the one before it, which must then be back from the device.
  static bool edits_need_history(const Decoding& decoding);
  // Adds the penalties, biases and bans for generated token number `index`, counted from 0.
  void add_edits(int64_t index, std::vector<LogitEdit>& edits) const;

  void append(const Candidate& chosen, std::span<const Candidate> alternatives);
  bool finished() const { return finished_; }
  const SharedVector<int32_t>& history() const { return history_; }  // The prompt, then what was generated.
  int64_t length() const { return history_.size() - std::ssize(request_->prompt); }
  // The text from byte `begin` on, as far as no stop string can still cut it.
  std::string final_text_from(int64_t begin) const;
  Completion completion() const;

 private:
  struct Occurrences {
    int32_t token = 0;
    int32_t generated = 0;  // 0 for a token that is only in the prompt.
  };

  bool history_ends_with(std::span<const int32_t> phrase) const;
  bool is_stop_token(int32_t token) const;
  std::string text_from(int64_t begin) const;
  bool cut_at_stop_string(int64_t unsearched);

  const DecodingContext* context_;
  const Request* request_;
  SharedVector<int32_t> history_;
  SharedVector<ScoredToken> scores_;
  SharedVector<char> text_;
  Utf8Stream utf8_;
  std::vector<Occurrences> seen_;     // By token. Kept only for penalties.
  std::optional<NgramIndex> ngrams_;  // Kept only for no_repeat_ngram_size.
  bool stopped_ = false;              // By something other than max_tokens.
  bool finished_ = false;
};

}  // namespace lockstep
