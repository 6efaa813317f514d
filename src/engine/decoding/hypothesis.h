#pragma once

#include <span>

#include "core/shared_vector.h"
#include "engine/decoding/ngram_index.h"
#include "engine/decoding/penalties.h"
#include "engine/decoding/request.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer.h"

namespace lockstep {

// A prompt, then what was generated.
using History = SharedVector<int32_t>;

bool ends_with(const History& history, std::span<const int32_t> phrase);

inline bool mask_allows(std::span<const uint32_t> mask, int32_t token) {
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

class Guesser;

// Rules that a program applies to all its requests, beyond what their fields can say.
class ExtraRules {
 public:
  virtual ~ExtraRules() = default;

  // Subtracted from the logit of each token in prompt or output.
  virtual float occurrence_penalty() const = 0;
  // Whether the output ends with the latest token, which stays in it.
  virtual bool stops(const History& history) const = 0;
};

// What decoding needs to know of the model and the program.
struct DecodingContext {
  int64_t vocab = 0;
  Tokens end_tokens;
  const Tokenizer* tokenizer = nullptr;
  GrammarCache* grammars = nullptr;  // Null without a tokenizer.
  const ExtraRules* rules = nullptr;
  Guesser* guesser = nullptr;  // Null if nothing is guessed.
};

// One continuation of a prompt as it grows: what may come next, and whether it has ended. Copies share the
// request and the context, which must outlive them. Without a grammar, a copy costs no more for a longer
// continuation.
class Hypothesis {
 public:
  Hypothesis(const DecodingContext& context, const Request& request);

  // Adds the penalties, biases and bans for the next token, less what follows from a table of counts() if the
  // sampler has one.
  void add_edits(bool has_table, std::vector<LogitEdit>& edits) const;
  const TokenCounts& counts() const { return counts_; }  // Empty once finished.
  // Whether a grammar or a list of tokens limits the next one. fill_mask() then says how.
  bool has_mask() const { return grammar_ || !request_->decoding.allowed_tokens.empty(); }
  void fill_mask(std::span<uint32_t> mask) const;  // This and the next may throw a GrammarError.

  void append(const Candidate& chosen, std::span<const Candidate> alternatives);
  // For a copy that looks ahead, and has no table of its own. Any mask must allow the token.
  void append_guess(int32_t token);
  bool finished() const { return finished_; }
  const History& history() const { return history_; }
  int64_t length() const { return history_.size() - std::ssize(request_->prompt); }  // Of the output.
  // The text from byte `begin` on, less any end that could be the start of a stop string.
  std::string final_text_from(int64_t begin) const;
  Completion completion() const;

 private:
  bool is_stop_token(int32_t token) const;
  bool grammar_has_ended() const;
  bool shows_in_text(int32_t token, bool ends_output) const;
  std::string text_from(int64_t begin) const;
  bool cut_at_stop_string(int64_t unsearched);

  const DecodingContext* context_;
  const Request* request_;
  History history_;
  SharedVector<ScoredToken> scores_;
  SharedVector<char> text_;
  Utf8Stream utf8_;
  TokenCounts counts_;
  std::optional<NgramIndex> ngrams_;  // Kept only for no_repeat_ngram_size.
  std::optional<GrammarMatcher> grammar_;
  int32_t guessed_ = 0;   // The last tokens of history_, which the sampler's table does not count.
  bool stopped_ = false;  // By something other than max_tokens.
  bool finished_ = false;
};

}  // namespace lockstep
