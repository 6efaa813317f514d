#include "engine/speculation/forced_tokens.h"

#include <algorithm>
#include <bit>

namespace lockstep {
namespace {

constexpr size_t kMostBeginnings = 24;
// Models have learnt from text that is split into few tokens, so they mostly take the longest.
constexpr float kChanceOfLongest = 0.85F;

}  // namespace

std::optional<Guess> forced_token(std::span<const uint32_t> mask, const Tokenizer* tokenizer) {
  Tokens allowed;
  for (int32_t word = 0; word < std::ssize(mask); ++word) {
    for (uint32_t bits = mask[word]; bits != 0; bits &= bits - 1) {
      if (allowed.size() == kMostBeginnings) return std::nullopt;
      allowed.push_back(32 * word + std::countr_zero(bits));
    }
  }
  if (allowed.size() == 1) return Guess{allowed[0], 1};
  if (allowed.empty() || tokenizer == nullptr) return std::nullopt;
  const auto text_of = [&](int32_t token) { return tokenizer->bytes_of(token); };
  const int32_t longest = std::ranges::max(allowed, {}, [&](int32_t token) { return text_of(token).size(); });
  if (!std::ranges::all_of(allowed,
                           [&](int32_t token) { return text_of(longest).starts_with(text_of(token)); }))
    return std::nullopt;
  return Guess{longest, kChanceOfLongest};
}

}  // namespace lockstep
