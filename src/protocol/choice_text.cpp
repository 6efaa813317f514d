#include "protocol/choice_text.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr std::string_view kReplacement = "\xef\xbf\xbd";  // U+FFFD

bool continues_a_character(char byte) { return (byte & 0xc0) == 0x80; }

int64_t count_characters(std::string_view text) {
  return std::ssize(text) - std::ranges::count_if(text, continues_a_character);
}

// A prompt given as token ids can end within a UTF-8 character. Returns the continuation bytes with which the
// completion then begins. The engine decodes a completion by itself, so its text has a U+FFFD for each.
std::string leading_part_of_character(const Tokenizer& tokenizer, const Completion& completion) {
  std::string bytes;
  std::string_view text = completion.text;
  for (const int32_t token : completion.tokens) {
    for (const char byte : tokenizer.bytes_of(token)) {
      if (!continues_a_character(byte) || !text.starts_with(kReplacement)) return bytes;
      bytes += byte;
      text.remove_prefix(kReplacement.size());
    }
  }
  return bytes;
}

// Counts the characters of a text as its tokens are decoded.
class CharacterCounter {
 public:
  // The character count if `bytes` were added and the text ended there. An unfinished character counts too.
  int64_t after(std::string_view bytes) const {
    Utf8Stream stream = stream_;
    std::string text;
    stream.append(bytes, text);
    stream.finish(text);
    return whole_ + count_characters(text);
  }
  // Adds a token's bytes, and returns the index of the character in which they begin.
  int64_t add(std::string_view bytes) {
    const int64_t place = bytes.empty() ? after("") : after(bytes.substr(0, 1)) - 1;
    std::string text;
    stream_.append(bytes, text);
    whole_ += count_characters(text);
    return place;
  }

 private:
  Utf8Stream stream_;
  int64_t whole_ = 0;
};

}  // namespace

std::string choice_text(const Tokenizer& tokenizer, const PromptLabel* echoed, const Completion& completion) {
  if (echoed == nullptr) return completion.text;
  if (echoed->text) return *echoed->text + completion.text;
  std::string text;
  Utf8Stream stream;
  for (const int32_t token : echoed->tokens) stream.append(tokenizer.bytes_of(token), text);
  const std::string part = leading_part_of_character(tokenizer, completion);
  stream.append(part, text);
  stream.finish(text);
  if (tokenizer.adds_leading_space() && text.starts_with(' ')) text.erase(0, 1);
  return text.append(completion.text, part.size() * kReplacement.size());
}

std::vector<int64_t> text_offsets(const Tokenizer& tokenizer, const PromptLabel* echoed,
                                  const Completion& completion, std::string_view text, bool skips_special) {
  std::vector<int64_t> offsets;
  CharacterCounter counter;
  int64_t unshown = 0;  // Characters that the prompt's tokens have and `text` lacks, such as a leading space.
  if (echoed != nullptr) {
    for (const int32_t token : echoed->tokens) offsets.push_back(counter.add(tokenizer.bytes_of(token)));
    unshown = counter.after("") - count_characters(choice_text(tokenizer, echoed, {}));
  }
  for (const int32_t token : completion.tokens)
    offsets.push_back(
        counter.add(skips_special && tokenizer.is_special(token) ? "" : tokenizer.bytes_of(token)));
  const int64_t length = count_characters(text);
  for (int64_t& offset : offsets) offset = std::clamp<int64_t>(offset - unshown, 0, length);
  return offsets;
}

}  // namespace lockstep
