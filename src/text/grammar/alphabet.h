#pragma once

#include <span>

#include "text/tokenizer.h"

namespace lockstep::grammar {

// XGrammar is quick at a string of bounded length only if each of its characters is one member of a single
// negated class, and an escape such as \n is two. So there an escape is matched as one stand-in, U+D800,
// which no real text has. This is that class, in EBNF.
inline constexpr const char* kCountedCharacter = R"([^"\\\u0000-\u001f])";
// A second stand-in, which both that class and a free string match.
inline constexpr const char* kSharedStandIn = R"([\ud801])";

// The tokens as XGrammar sees them: first the model's, and then a twin of each that has a backslash, in which
// stand-ins replace the escapes. A token is allowed if it or its twin is.
class Alphabet {
 public:
  // What one output has begun and not finished, which XGrammar does not follow.
  struct Unfinished {
    std::string escape;          // Such as "\u00". XGrammar has already had its stand-in.
    bool after_byte_ed = false;  // Some bytes would now spell a surrogate.
  };

  Alphabet(const Tokenizer& tokenizer, int64_t vocab);

  const std::vector<std::string>& texts() const { return texts_; }  // XGrammar never allows an empty one.

  // Turns a mask over texts() into one over the model's tokens. Only for when no escape is unfinished.
  void fold_mask(std::span<const uint32_t> wide, bool use_twins, const Unfinished& unfinished,
                 std::span<uint32_t> mask) const;
  // For when one is: the tokens that go on with it, and do not go past its end.
  void fill_escape_mask(const Unfinished& unfinished, std::span<uint32_t> mask) const;

  // These note a token of the output: one matched as itself or that goes on with an escape, and one matched
  // as its twin.
  void note(int32_t token, Unfinished& unfinished) const;
  void note_twin(int32_t token, Unfinished& unfinished) const;
  std::optional<int32_t> twin_of(int32_t token) const;
  std::string for_any_string(int32_t twin) const;  // Its text, with the second stand-in for the first.

 private:
  struct Twin {
    int32_t token = 0;
    std::string unfinished_escape;  // With which the token ends, if any.
  };

  int64_t vocab_;
  std::vector<std::string> texts_;
  std::vector<Twin> twins_;                 // Ascending. Twin i is texts_[vocab_ + i].
  std::vector<int32_t> parts_of_escapes_;   // Tokens that might go on with one.
  std::vector<int32_t> surrogate_endings_;  // Tokens that must not follow the byte 0xed.
};

}  // namespace lockstep::grammar
