#include "text/grammar/alphabet.h"

#include <algorithm>

namespace lockstep::grammar {
namespace {

constexpr std::string_view kStandInBytes = "\xed\xa0\x80";
constexpr std::string_view kShortEscapes = "\"\\/bfnrt";
constexpr std::string_view kHexDigits = "0123456789abcdefABCDEF";

bool has(std::string_view set, char byte) { return set.find(byte) != std::string_view::npos; }

// The length that the escape has which `text` begins with, or will have once finished. 0 if it is no escape.
// A pair of surrogates would be two escapes for one character, so \ud800 to \udfff do not count.
size_t escape_length(std::string_view text) {
  if (text.size() == 1 || has(kShortEscapes, text[1])) return 2;
  const std::string_view digits = text.substr(2, 4);
  const bool is_surrogate = digits.size() > 1 && has("dD", digits[0]) && digits[1] > '7';
  return text[1] == 'u' && digits.find_first_not_of(kHexDigits) == std::string_view::npos && !is_surrogate
             ? 6
             : 0;
}

bool ends_a_surrogate(char second_byte) { return (second_byte & 0xe0) == 0xa0; }

bool spells_a_surrogate(std::string_view text) {
  return std::ranges::adjacent_find(
             text, [](char a, char b) { return a == '\xed' && ends_a_surrogate(b); }) != text.end();
}

void set_bit(std::span<uint32_t> mask, int64_t index) { mask[index / 32] |= 1U << index % 32; }
void clear_bit(std::span<uint32_t> mask, int64_t index) { mask[index / 32] &= ~(1U << index % 32); }

}  // namespace

Alphabet::Alphabet(const Tokenizer& tokenizer, int64_t vocab) : vocab_(vocab), texts_(vocab) {
  const std::string in_escapes = std::string(kShortEscapes) + "u" + std::string(kHexDigits);
  for (int32_t token = 0; token < vocab; ++token) {
    std::string_view bytes = tokenizer.bytes_of(token);
    // No UTF-8 has this byte, so only Token(id) matches a special token.
    if (tokenizer.is_special(token)) texts_[token] = "\xff" + std::to_string(token);
    if (tokenizer.is_special(token) || bytes.empty() || spells_a_surrogate(bytes)) continue;
    texts_[token] = bytes;
    if (ends_a_surrogate(bytes[0])) surrogate_endings_.push_back(token);
    if (bytes.find_first_not_of(in_escapes) == std::string_view::npos) parts_of_escapes_.push_back(token);

    std::string twin;
    std::string_view escape;
    for (size_t at = bytes.find('\\'); at != std::string_view::npos && escape_length(bytes.substr(at)) > 0;
         at = bytes.find('\\')) {
      escape = bytes.substr(at, escape_length(bytes.substr(at)));
      twin.append(bytes.substr(0, at)).append(kStandInBytes);
      bytes.remove_prefix(at + escape.size());
    }
    if (twin.empty() || has(bytes, '\\')) continue;
    texts_.push_back(twin.append(bytes));
    twins_.push_back({token, std::string(escape.size() < escape_length(escape) ? escape : "")});
  }
}

void Alphabet::fold_mask(std::span<const uint32_t> wide, bool use_twins, const Unfinished& unfinished,
                         std::span<uint32_t> mask) const {
  std::ranges::copy(wide.first(mask.size()), mask.begin());
  for (int64_t index = vocab_; index < 32 * std::ssize(mask); ++index) clear_bit(mask, index);
  for (int64_t index = vocab_; use_twins && index < std::ssize(texts_); ++index) {
    if ((wide[index / 32] >> index % 32 & 1) != 0) set_bit(mask, twins_[index - vocab_].token);
  }
  if (!unfinished.after_byte_ed) return;
  for (const int32_t token : surrogate_endings_) clear_bit(mask, token);
}

void Alphabet::fill_escape_mask(const Unfinished& unfinished, std::span<uint32_t> mask) const {
  std::ranges::fill(mask, 0);
  for (const int32_t token : parts_of_escapes_) {
    const std::string longer = unfinished.escape + texts_[token];
    if (longer.size() <= escape_length(longer)) set_bit(mask, token);
  }
}

void Alphabet::note(int32_t token, Unfinished& unfinished) const {
  unfinished.after_byte_ed = texts_[token].ends_with('\xed');
  if (unfinished.escape.empty()) return;
  unfinished.escape += texts_[token];
  if (unfinished.escape.size() == escape_length(unfinished.escape)) unfinished.escape.clear();
}

void Alphabet::note_twin(int32_t token, Unfinished& unfinished) const {
  note(token, unfinished);
  unfinished.escape = twins_[twin_of(token).value() - vocab_].unfinished_escape;
}

std::string Alphabet::for_any_string(int32_t twin) const {
  std::string text = texts_[twin];
  for (size_t at = text.find(kStandInBytes); at != std::string::npos; at = text.find(kStandInBytes, at + 1))
    ++text[at + 2];
  return text;
}

std::optional<int32_t> Alphabet::twin_of(int32_t token) const {
  const auto twin = std::ranges::lower_bound(twins_, token, {}, &Twin::token);
  if (twin == twins_.end() || twin->token != token) return std::nullopt;
  return vocab_ + (twin - twins_.begin());
}

}  // namespace lockstep::grammar
