// vocab.json with merges.txt, and SentencePiece's tokenizer.model. Unlike tokenizer.json, both leave added
// tokens and the template to files beside them.

#include <sentencepiece_processor.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/file.h"
#include "core/lines.h"
#include "text/formats.h"
#include "text/stated_tokens.h"
#include "text/utf8.h"

namespace lockstep::text {
namespace {

constexpr std::string_view kQwen2Words = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                         R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// A class keeps its way of cutting words in its code, where vocab.json and merges.txt do not show it.
std::vector<PreTokenizer> pre_tokenizers_of_class(const Settings& settings) {
  const bool add_prefix_space = settings.add_prefix_space.value_or(false);
  switch (settings.tokenizer_class) {
    case TokenizerClass::Gpt2:
    case TokenizerClass::GptNeoX: return {byte_level(add_prefix_space, true)};
    case TokenizerClass::Qwen2:
      return {split_on(Pattern::regex(kQwen2Words), SplitBehavior::Isolated),
              byte_level(add_prefix_space, false)};
    default:
      fail(
          "tokenizer_class '{}' needs a tokenizer.json; only GPT-2's and Qwen2's kinds are read from "
          "vocab.json",
          excerpt(settings.class_name));
  }
}

// Gemma's file lists these among its user-defined symbols, with HTML tags and runs of spaces.
bool marks_a_turn(const Settings& settings, std::string_view piece) {
  return settings.class_in_effect() == TokenizerClass::Gemma &&
         (piece == "<start_of_turn>" || piece == "<end_of_turn>");
}

// Encodes with SentencePiece, but puts the space mark before a piece of text only where Hugging Face does.
class SentencePieceEncoder {
 public:
  SentencePieceEncoder(std::shared_ptr<const sentencepiece::SentencePieceProcessor> model,
                       PrependScheme scheme)
      : model_(std::move(model)), scheme_(scheme), sentinel_tokens_(encode(kSentinel).size()) {}

  void operator()(std::string_view piece, bool starts_text, std::vector<int32_t>& tokens) const {
    // SentencePiece's own way, `legacy`, adds the mark even before a space. The newer way does not.
    const bool has_space = piece.starts_with(' ') || piece.starts_with(kSpaceMark);
    const bool prepend =
        scheme_ == PrependScheme::Always || (scheme_ == PrependScheme::First && starts_text && !has_space);
    const std::vector<int> ids = encode(std::string(kSentinel).append(prepend ? " " : "").append(piece));
    tokens.insert(tokens.end(), ids.begin() + std::min(sentinel_tokens_, ids.size()), ids.end());
  }

 private:
  // The library cannot be told to leave its own mark out, so the mark goes on U+10FFFD, a private character
  // that merges with nothing, and the tokens of both are dropped.
  static constexpr std::string_view kSentinel = "\xf4\x8f\xbf\xbd";

  std::vector<int> encode(std::string_view text) const {
    std::vector<int> ids;
    const auto status = model_->Encode(text, &ids);
    if (!status.ok()) fail("SentencePiece cannot encode the text: {}", excerpt(status.ToString()));
    return ids;
  }

  std::shared_ptr<const sentencepiece::SentencePieceProcessor> model_;
  PrependScheme scheme_;
  size_t sentinel_tokens_;
};

}  // namespace

Pipeline read_vocab_and_merges(const std::filesystem::path& folder, Settings settings) {
  if (settings.tokenizer_class == TokenizerClass::Unstated) {
    const bool is_qwen = settings.family_class == TokenizerClass::Qwen2;
    settings.tokenizer_class = is_qwen ? TokenizerClass::Qwen2 : TokenizerClass::Gpt2;
  }
  std::vector<PreTokenizer> pre_tokenizers = pre_tokenizers_of_class(settings);
  Vocabulary vocabulary = read_vocabulary(read_json_file(folder / "vocab.json", kMaxFileBytes));
  const std::string merges_text = read_file(folder / "merges.txt", kMaxFileBytes);
  std::vector<std::string> merge_lines;  // What `merges` points into.
  for (LineReader lines = lines_of(merges_text, "merges.txt"); std::optional<Line> line = lines.next();) {
    if (!line->text.starts_with("#version")) merge_lines.push_back(std::move(line->text));
  }
  MergeList merges;
  for (const std::string& line : merge_lines) merges.push_back(parse_merge(trim(line)));

  Pipeline pipeline;
  if (settings.tokenizer_class == TokenizerClass::GptNeoX ||
      settings.tokenizer_class == TokenizerClass::Qwen2) {
    pipeline.normalizers = {to_nfc};
  }
  add_stated_tokens(settings, vocabulary, pipeline);
  pipeline.use_bpe(std::move(vocabulary), merges, {}, std::move(pre_tokenizers), {byte_level_bytes});
  return pipeline;
}

Pipeline read_sentencepiece(const std::filesystem::path& folder, Settings settings) {
  const auto model = std::make_shared<sentencepiece::SentencePieceProcessor>();
  if (!model->LoadFromSerializedProto(read_file(folder / "tokenizer.model", kMaxFileBytes)).ok()) {
    fail(
        "not a SentencePiece model; Llama 3's file of this name is of another kind, so use its "
        "tokenizer.json");
  }
  // A class that is not known here gets the usual special tokens, if the vocabulary has them.
  if (settings.tokenizer_class == TokenizerClass::Other) settings.tokenizer_class = TokenizerClass::Unstated;
  settings.add_bos_token = settings.add_bos_token.value_or(true);

  Pipeline pipeline;
  Vocabulary vocabulary;
  const Pattern mark = Pattern::literal(kSpaceMark);
  for (int32_t id = 0; id < model->GetPieceSize(); ++id) {
    const std::string& piece = model->IdToPiece(id);
    check_utf8(piece, "a token");
    vocabulary.emplace(piece, id);
    pipeline.token_bytes.push_back(model->IsByte(id) ? byte_fallback_bytes(piece)
                                                     : replace_all(piece, mark, " "));
    if (model->IsControl(id) || model->IsUnknown(id) || marks_a_turn(settings, piece)) {
      pipeline.added_tokens.push_back({.id = id, .content = piece, .special = true});
    }
  }
  add_stated_tokens(settings, vocabulary, pipeline);

  const std::vector<std::string> sample = model->EncodeAsPieces("a");
  const bool model_adds_space = !sample.empty() && sample[0].starts_with(kSpaceMark);
  pipeline.adds_leading_space = settings.add_prefix_space.value_or(model_adds_space);
  const PrependScheme scheme = settings.legacy.value_or(true) ? PrependScheme::Always : PrependScheme::First;
  pipeline.encode_piece =
      SentencePieceEncoder(model, pipeline.adds_leading_space ? scheme : PrependScheme::Never);
  return pipeline;
}

}  // namespace lockstep::text
