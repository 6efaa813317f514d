#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

namespace lockstep {

// The last tokens of a text.
class Suffix {
 public:
  static constexpr int32_t kLength = 24;

  Suffix() { tokens_.fill(kBeforeStart); }

  void push(int32_t token);
  int32_t back(int32_t distance) const { return tokens_[distance]; }  // 0 is the latest.

 private:
  static constexpr int32_t kBeforeStart = -1;

  std::array<int32_t, kLength> tokens_{};
};

// What followed a suffix where it occurred before.
struct Continuation {
  enum class Support { Disputed, Alone, Unanimous };  // By the other places that match about as well.

  int32_t token = 0;
  int64_t position = 0;  // Of that token, in the index.
  int32_t matched = 0;   // How many tokens before it equal the suffix's last; at least 1.
  Support support = Support::Alone;
};

// Keeps the latest tokens of a text, and finds where a suffix occurs in them. Its memory is fixed, and a call
// takes constant time: hash chains link the places that follow the same 1, 2 and 4 tokens, and only the
// latest few of a chain are looked at.
class SuffixIndex {
 public:
  explicit SuffixIndex(int64_t capacity);  // A power of two, from 2.

  int64_t size() const { return size_; }  // Counting the tokens that it has forgotten.
  void append(int32_t token);
  void end_text();  // No match reaches across this.

  // By a vote among the places that match, in which longer matches count for more.
  std::optional<Continuation> continuation(const Suffix& suffix) const;
  // From the place in [begin, end) that matches longest, and the first among equals.
  std::optional<Continuation> continuation_within(const Suffix& suffix, int64_t begin, int64_t end) const;

 private:
  struct Chains {
    int32_t lead = 0;  // How many tokens are hashed.
    // Both hold positions modulo 2^32. A stale one is harmless, since tokens are compared anyway.
    std::vector<uint32_t> latest;   // By bucket.
    std::vector<uint32_t> earlier;  // By position: the one before it in its bucket.

    size_t bucket(const Suffix& suffix) const;
  };

  size_t place(int64_t position) const { return position & (std::ssize(tokens_) - 1); }
  int64_t oldest() const;
  std::optional<Continuation> continuation_at(const Suffix& suffix, int64_t position) const;
  std::optional<Continuation> vote(const Suffix& suffix, const Chains& chains) const;

  std::vector<int32_t> tokens_;  // A ring.
  std::vector<Chains> chains_;   // Longest lead first.
  Suffix suffix_;
  int64_t size_ = 0;
};

}  // namespace lockstep
