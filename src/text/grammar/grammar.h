#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "core/error.h"
#include "text/grammar/spec.h"
#include "text/tokenizer.h"

namespace lockstep {

struct CompiledGrammar;

// It fails one request, and no more.
class GrammarError : public Error {
 public:
  using Error::Error;
};

// How far one output has come in its grammar. A copy goes on by itself.
class GrammarMatcher {
 public:
  explicit GrammarMatcher(const CompiledGrammar& grammar);
  GrammarMatcher(const GrammarMatcher& other);
  GrammarMatcher(GrammarMatcher&& other) noexcept;
  GrammarMatcher& operator=(GrammarMatcher other) noexcept;
  ~GrammarMatcher();

  // Sets bit (token % 32) of word (token / 32) for each token that may come next, and clears the others. The
  // grammar knows no end token. This and the next throw a GrammarError for one too costly to follow.
  void fill_mask(std::span<uint32_t> mask) const;
  void accept(int32_t token);  // One that the mask allowed.
  bool complete() const;       // Whether the output so far is valid as a whole.

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Compiles each distinct spec once, for one model, and forgets the least recently used when it is full. Safe
// to share between threads.
class GrammarCache {
 public:
  // `vocab` is the model's, which may be padded past the tokenizer's. The tokenizer must outlive this.
  GrammarCache(const Tokenizer& tokenizer, int64_t vocab);
  ~GrammarCache();

  // Throws an Error, which is remembered too, for a spec that is broken, too large or cannot be enforced.
  std::shared_ptr<const CompiledGrammar> get(const GrammarSpec& spec);
  int64_t compilations() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// What the user should know of a grammar, or empty.
const std::string& warning_of(const CompiledGrammar& grammar);

}  // namespace lockstep
