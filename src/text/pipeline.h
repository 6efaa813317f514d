#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "text/bpe.h"
#include "text/steps.h"
#include "text/tokenizer.h"

namespace lockstep::text {

inline constexpr int32_t kMaxTokens = 1 << 21;

// A token that is found in the text before the model sees it.
struct AddedToken {
  int32_t id = 0;
  std::string content;
  bool special = false;
  bool normalized = false;   // Looked for after the normalizers rather than before.
  bool single_word = false;  // Not found inside a word.
  bool lstrip = false;       // Takes the white space before it.
  bool rstrip = false;       // Takes the white space after it.

  bool operator==(const AddedToken&) const = default;
};

// Appends the tokens of a non-empty piece of text that holds no added token.
using PieceEncoder =
    std::function<void(std::string_view piece, bool starts_text, std::vector<int32_t>& tokens)>;

// A tokenizer, as each file format describes it.
struct Pipeline {
  std::vector<AddedToken> added_tokens;
  std::vector<Normalizer> normalizers;
  PieceEncoder encode_piece;
  std::vector<int32_t> prefix;  // The template: what goes before and after a text.
  std::vector<int32_t> suffix;
  std::vector<std::string> token_bytes;  // By id; added tokens need not be here.
  bool adds_leading_space = false;
  bool split_special_tokens = false;  // Their text is encoded like any other.
  std::optional<int32_t> end_token;
  std::map<std::string, std::string> tokens_by_role;

  // Sets encode_piece and token_bytes. The `decoders` turn a token into its bytes, one after the other.
  void use_bpe(Vocabulary vocabulary, const MergeList& merges, const BpeOptions& options,
               std::vector<PreTokenizer> pre_tokenizers, const std::vector<Normalizer>& decoders);
};

std::unique_ptr<Tokenizer> make_tokenizer(Pipeline pipeline);

}  // namespace lockstep::text
