#include "text/pipeline.h"

#include <algorithm>
#include <array>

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

  // Appends the ids of the added tokens, and has `encode_rest` append those of the text between them.
  void encode(std::string_view text, bool starts_text, const PieceEncoder& encode_rest,
              std::vector<int32_t>& ids) const {
    size_t done = 0;
    const auto encode_up_to = [&](size_t end) {
      if (end > done) encode_rest(text.substr(done, end - done), starts_text && done == 0, ids);
    };
    for (size_t at = 0; at < text.size();) {
      const AddedToken* token = longest_at_start(text.substr(at));
      if (token == nullptr) {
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
      if (token.normalized) token.content = normalize(token.content);
      if (bytes[token.id].empty() || token.special) {
        const bool has_marks = token.normalized && pipeline_.adds_leading_space;
        bytes[token.id] = has_marks ? replace_all(token.content, space_mark, " ") : token.content;
      }
      (token.normalized ? in_normalized_text_ : in_raw_text_).add(token);
    }
    for (const auto* part : {&pipeline_.prefix, &pipeline_.suffix}) {
      for (const int32_t id : *part) {
        if (id >= size()) fail("the template has token {}; expected an id below {}", id, size());
      }
    }
  }

  std::vector<int32_t> encode(std::string_view text, bool add_special) const override {
    check_utf8(text, "the text");
    std::vector<int32_t> tokens;
    if (add_special) tokens = pipeline_.prefix;
    const auto encode_raw_piece = [this](std::string_view piece, bool starts_text,
                                         std::vector<int32_t>& ids) {
      in_normalized_text_.encode(normalize(piece), starts_text, pipeline_.encode_piece, ids);
    };
    in_raw_text_.encode(text, true, encode_raw_piece, tokens);
    if (add_special) tokens.insert(tokens.end(), pipeline_.suffix.begin(), pipeline_.suffix.end());
    return tokens;
  }

  std::string_view bytes_of(int32_t token) const override {
    return token >= 0 && token < size() ? pipeline_.token_bytes[token] : std::string_view();
  }

  bool adds_leading_space() const override { return pipeline_.adds_leading_space; }
  int32_t size() const override { return std::ssize(pipeline_.token_bytes); }
  std::optional<int32_t> end_token() const override { return pipeline_.end_token; }

 private:
  std::string normalize(std::string_view text) const {
    std::string result(text);
    for (const Normalizer& normalizer : pipeline_.normalizers) result = normalizer(result);
    return result;
  }

  Pipeline pipeline_;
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
