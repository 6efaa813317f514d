#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// The tokens that a tokenizer's files list apart from its vocabulary.
struct NamedTokens {
  std::map<std::string, int32_t, std::less<>> special;  // By their text.
  std::vector<std::string> other_added;                 // Such as Qwen's <think>.
  std::map<std::string, std::string> by_role;           // The text of "bos_token" and the like.
};

// Safe to share between threads.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  // Hugging Face's ids. `add_special` applies the file's template, such as a leading BOS. Throws an Error for
  // text that is not UTF-8.
  virtual std::vector<int32_t> encode(std::string_view text, bool add_special) const = 0;
  // As encode(), for the pieces joined into one text. An added token that is spelled
  // where a piece other than the first begins is encoded as ordinary text.
  virtual std::vector<int32_t> encode_pieces(const std::vector<std::string>& pieces,
                                             bool add_special) const = 0;
  // The bytes that the token adds to a text that it continues; they may be part of a character. Empty for an
  // id that the tokenizer lacks, such as a model's padding rows.
  virtual std::string_view bytes_of(int32_t token) const = 0;
  // Whether encode() puts a space before the text, which decoding a whole text takes off again.
  virtual bool adds_leading_space() const = 0;
  virtual int32_t size() const = 0;  // One past the largest id.
  // The id of the tokenizer's eos_token, if it has one.
  virtual std::optional<int32_t> end_token() const = 0;
  virtual bool is_special(int32_t token) const = 0;
  virtual const NamedTokens& named_tokens() const = 0;
};

// Null if the folder holds no tokenizer. Throws an Error for one that is broken or not supported.
// As in transformers, the `model_type` stands in for a class that the files do not state.
std::unique_ptr<Tokenizer> load_tokenizer(const std::filesystem::path& folder,
                                          std::string_view model_type = "");

// Turns bytes into valid UTF-8 as they come, holding back a character until it is whole. Each maximal
// ill-formed sequence becomes one U+FFFD, as in Hugging Face's decoder.
class Utf8Stream {
 public:
  void append(std::string_view bytes, std::string& text);
  void finish(std::string& text);  // Gives up on what is held back.

 private:
  std::string held_;
};

// What the tokens add to a text before them, so it keeps a leading space.
std::string decode_continuation(const Tokenizer& tokenizer, const std::vector<int32_t>& tokens);
// A whole text, special tokens included.
std::string decode(const Tokenizer& tokenizer, const std::vector<int32_t>& tokens);

}  // namespace lockstep
