#include "text/pipeline.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <unordered_set>

#include "core/error.h"
#include "text/utf8.h"

namespace lockstep::text {
namespace {

bool is_space(std::string_view character) {
  static const Pattern space = Pattern::regex(R"(\s)");
  return space.find(character).has_value();
}

bool is_in_word(std::string_view character) {
  static const Pattern word = Pattern::regex(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])");
  return word.find(character).has_value();
}

bool stands_alone(std::string_view before, std::string_view after) {
  return (before.empty() || !is_in_word(last_character(before))) &&
         (after.empty() || !is_in_word(first_character(after)));
}

// A mark that is not in the text, and that normalizers leave alone: the text's hash, in noncharacters.
std::string mark_absent_from(const std::vector<std::string>& pieces) {
  uint64_t hash = 0;
  for (const std::string& piece : pieces) hash = hash * 31 + std::hash<std::string>()(piece);
  std::string mark = to_utf8(0xfdef);
  for (int shift = 0; shift < 64; shift += 4) mark += to_utf8(0xfdd0 + (hash >> shift & 15));
  return mark;
}

// Finds added tokens: the leftmost, and of those the longest.
class AddedTokenFinder {
 public:
  explicit AddedTokenFinder(bool skips_special) : skips_special_(skips_special) {}

  void add(AddedToken token) {
    if (token.content.empty()) return;
    int32_t node = 0;
    for (const char byte : token.content) {
      const auto [edge, is_new] = edges_.try_emplace(edge_key(node, byte), std::ssize(token_at_node_));
      if (is_new) token_at_node_.push_back(-1);
      node = edge->second;
    }
    token_at_node_[node] = std::ssize(tokens_);
    begins_a_token_[static_cast<uint8_t>(token.content[0])] = true;
    tokens_.push_back(std::move(token));
  }

  // Appends the ids of the added tokens, and has `encode_rest` append those of the text between them. One
  // that comes right after `mark`, unless that is empty, counts as text.
  void encode(std::string_view text, bool starts_text, std::string_view mark, const PieceEncoder& encode_rest,
              std::vector<int32_t>& ids) const {
    size_t done = 0;
    const auto encode_up_to = [&](size_t end) {
      if (end > done) encode_rest(text.substr(done, end - done), starts_text && done == 0, ids);
    };
    for (size_t at = 0; at < text.size();) {
      const AddedToken* token = longest_at_start(text.substr(at));
      if (token == nullptr || (!mark.empty() && text.substr(0, at).ends_with(mark))) {
        ++at;
        continue;
      }
      size_t begin = at;
      at += token->content.size();
      if (token->special && skips_special_) continue;
      if (token->single_word && !stands_alone(text.substr(0, begin), text.substr(at))) continue;
      while (token->lstrip && begin > done && is_space(last_character(text.substr(0, begin)))) {
        begin -= last_character(text.substr(0, begin)).size();
      }
      encode_up_to(begin);
      ids.push_back(token->id);
      done = token->rstrip ? std::max(done, at) : at;
      while (token->rstrip && done < text.size() && is_space(first_character(text.substr(done)))) {
        done += first_character(text.substr(done)).size();
      }
    }
    encode_up_to(text.size());
  }

 private:
  static int64_t edge_key(int32_t node, uint8_t byte) { return int64_t{node} << 8 | byte; }

  const AddedToken* longest_at_start(std::string_view text) const {
    if (!begins_a_token_[static_cast<uint8_t>(text[0])]) return nullptr;
    const AddedToken* longest = nullptr;
    int32_t node = 0;
    for (const char byte : text) {
      const auto edge = edges_.find(edge_key(node, byte));
      if (edge == edges_.end()) break;
      node = edge->second;
      if (token_at_node_[node] >= 0) longest = &tokens_[token_at_node_[node]];
    }
    return longest;
  }

  bool skips_special_;
  std::vector<AddedToken> tokens_;
  std::unordered_map<int64_t, int32_t> edges_;  // A trie of their contents, whose root is node 0.
  std::vector<int32_t> token_at_node_ = {-1};
  std::array<bool, 256> begins_a_token_{};
};

class PipelineTokenizer final : public Tokenizer {
 public:
  explicit PipelineTokenizer(Pipeline pipeline) : pipeline_(std::move(pipeline)) {
    auto& bytes = pipeline_.token_bytes;
    const Pattern space_mark = Pattern::literal(kSpaceMark);
    for (AddedToken token : pipeline_.added_tokens) {
      bytes.resize(std::max<size_t>(bytes.size(), token.id + 1));
      added_ids_.insert(token.id);
      special_.resize(bytes.size());
      special_[token.id] = token.special;
      if (token.special) named_.special[token.content] = token.id;
      if (!token.special) named_.other_added.push_back(token.content);
      if (token.normalized) token.content = normalize(token.content);
      if (bytes[token.id].empty() || token.special) {
        const bool has_marks = token.normalized && pipeline_.adds_leading_space;
        bytes[token.id] = has_marks ? replace_all(token.content, space_mark, " ") : token.content;
      }
      (token.normalized ? in_normalized_text_ : in_raw_text_).add(token);
    }
    named_.by_role = pipeline_.tokens_by_role;
    for (const auto* part : {&pipeline_.prefix, &pipeline_.suffix}) {
      for (const int32_t id : *part) {
        if (id >= size()) fail("the template has token {}; expected an id below {}", id, size());
      }
    }
  }

  std::vector<int32_t> encode(std::string_view text, bool add_special) const override {
    return encode_marked(text, add_special, "", pipeline_.encode_piece);
  }

  std::vector<int32_t> encode_pieces(const std::vector<std::string>& pieces,
                                     bool add_special) const override {
    if (pieces.size() == 1) return encode(pieces[0], add_special);
    const std::string mark = mark_absent_from(pieces);
    const std::string text = fmt::format("{}", fmt::join(pieces, mark));
    const Pattern marks = Pattern::literal(mark);
    const auto encode_unmarked = [&](std::string_view piece, bool starts_text, std::vector<int32_t>& ids) {
      const std::string plain = replace_all(piece, marks, "");
      std::vector<int32_t> found;
      if (!plain.empty()) pipeline_.encode_piece(plain, starts_text, found);
      for (const int32_t id : found) append_as_text(id, piece, mark, ids);
    };
    return encode_marked(text, add_special, mark, encode_unmarked);
  }

  std::string_view bytes_of(int32_t token) const override {
    return token >= 0 && token < size() ? pipeline_.token_bytes[token] : std::string_view();
  }

  bool adds_leading_space() const override { return pipeline_.adds_leading_space; }
  int32_t size() const override { return std::ssize(pipeline_.token_bytes); }
  std::optional<int32_t> end_token() const override { return pipeline_.end_token; }

  bool is_special(int32_t token) const override {
    return token >= 0 && token < std::ssize(special_) && special_[token];
  }
  const NamedTokens& named_tokens() const override { return named_; }

 private:
  std::vector<int32_t> encode_marked(std::string_view text, bool add_special, std::string_view mark,
                                     const PieceEncoder& encode_rest) const {
    check_utf8(text, "the text");
    std::vector<int32_t> tokens;
    if (add_special) tokens = pipeline_.prefix;
    const auto encode_raw_piece = [&](std::string_view piece, bool starts_text, std::vector<int32_t>& ids) {
      in_normalized_text_.encode(normalize(piece), starts_text, mark, encode_rest, ids);
    };
    in_raw_text_.encode(text, true, mark, encode_raw_piece, tokens);
    if (add_special) tokens.insert(tokens.end(), pipeline_.suffix.begin(), pipeline_.suffix.end());
    return tokens;
  }

  // Some vocabularies make an added token of ordinary text too, as SentencePiece does with its user-defined
  // symbols. One that stands after a mark in `piece` is then spelled byte by byte.
  void append_as_text(int32_t id, std::string_view piece, const std::string& mark,
                      std::vector<int32_t>& ids) const {
    const std::string_view bytes = bytes_of(id);
    if (!added_ids_.contains(id) || piece.find(mark + std::string(bytes)) == std::string_view::npos)
      return ids.push_back(id);
    for (const char byte : bytes) {
      const auto single = std::ranges::find(pipeline_.token_bytes, std::string{byte});
      if (single == pipeline_.token_bytes.end() || bytes.size() == 1)
        fail("the text spells the control token {}, which this tokenizer cannot write as ordinary text",
             excerpt(bytes));
      ids.push_back(static_cast<int32_t>(single - pipeline_.token_bytes.begin()));
    }
  }

  std::string normalize(std::string_view text) const {
    std::string result(text);
    for (const Normalizer& normalizer : pipeline_.normalizers) result = normalizer(result);
    return result;
  }

  Pipeline pipeline_;
  NamedTokens named_;
  std::vector<bool> special_;  // By id.
  std::unordered_set<int32_t> added_ids_;
  AddedTokenFinder in_raw_text_{pipeline_.split_special_tokens};
  AddedTokenFinder in_normalized_text_{pipeline_.split_special_tokens};
};

}  // namespace

void Pipeline::use_bpe(Vocabulary vocabulary, const MergeList& merges, const BpeOptions& options,
                       std::vector<PreTokenizer> pre_tokenizers, const std::vector<Normalizer>& decoders) {
  for (const auto& [token, id] : vocabulary) {
    if (id >= std::ssize(token_bytes)) token_bytes.resize(id + 1);
    token_bytes[id] = token;
    for (const Normalizer& decoder : decoders) token_bytes[id] = decoder(token_bytes[id]);
  }
  encode_piece = [bpe = std::make_shared<const Bpe>(std::move(vocabulary), merges, options),
                  steps = std::move(pre_tokenizers)](std::string_view piece, bool starts_text,
                                                     std::vector<int32_t>& tokens) {
    Words words;
    words.add(piece);
    for (const PreTokenizer& step : steps) {
      Words finer;
      for (size_t i = 0; i < words.size(); ++i) step(words[i], starts_text && i == 0, finer);
      words = std::move(finer);
    }
    bpe->encode(words, tokens);
  };
}

std::unique_ptr<Tokenizer> make_tokenizer(Pipeline pipeline) {
  return std::make_unique<PipelineTokenizer>(std::move(pipeline));
}

}  // namespace lockstep::text
