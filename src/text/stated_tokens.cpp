#include "text/stated_tokens.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/error.h"

namespace lockstep::text {
namespace {

// A pipeline's added tokens, by their text.
class AddedTokens {
 public:
  AddedTokens(const Vocabulary& vocabulary, std::vector<AddedToken>& tokens)
      : vocabulary_(vocabulary), tokens_(tokens) {
    for (const auto& [content, id] : vocabulary) next_id_ = std::max(next_id_, id + 1);
    for (size_t i = 0; i < tokens.size(); ++i) {
      places_[tokens[i].content] = i;
      next_id_ = std::max(next_id_, tokens[i].id + 1);
    }
  }

  const AddedToken* find(const std::string& content) const {
    const auto place = places_.find(content);
    return place == places_.end() ? nullptr : &tokens_[place->second];
  }

  std::optional<int32_t> id_of(const std::string& content) const {
    if (const AddedToken* token = find(content)) return token->id;
    const auto entry = vocabulary_.find(content);
    return entry == vocabulary_.end() ? std::nullopt : std::optional(entry->second);
  }

  // As in transformers, known text keeps its id and new text takes the next one, whatever id is stated.
  void add_or_replace(AddedToken token) {
    if (token.content.empty()) return;
    const std::optional<int32_t> known = id_of(token.content);
    if (!known && next_id_ == kMaxTokens) fail("there are more tokens than the limit of {}", kMaxTokens);
    token.id = known ? *known : next_id_++;
    const auto [place, is_new] = places_.try_emplace(token.content, tokens_.size());
    if (is_new) tokens_.emplace_back();
    tokens_[place->second] = std::move(token);
  }

 private:
  const Vocabulary& vocabulary_;
  std::vector<AddedToken>& tokens_;
  std::unordered_map<std::string, size_t> places_;
  int32_t next_id_ = 0;
};

using TokensByRole = decltype(Settings::tokens_by_role);

// Where no class is stated, transformers picks one by the model's family. A family can have tokenizers of
// several kinds, so here only tokens that are present get a role.
TokensByRole with_class_defaults(const Settings& settings, const AddedTokens& tokens) {
  TokensByRole roles = settings.tokens_by_role;
  const TokenizerClass stated = settings.tokenizer_class;
  const auto offer = [&](const char* role, const char* content, bool is_of_class) {
    if (is_of_class || (stated == TokenizerClass::Unstated && tokens.id_of(content))) {
      roles.try_emplace(role, AddedToken{.content = content, .special = true});
    }
  };
  // These come first, since Gemma's vocabulary has Llama's <s> and </s> too, as HTML.
  if (settings.class_in_effect() == TokenizerClass::Gemma) {
    offer("bos_token", "<bos>", stated == TokenizerClass::Gemma);
    offer("eos_token", "<eos>", stated == TokenizerClass::Gemma);
    offer("unk_token", "<unk>", stated == TokenizerClass::Gemma);
    offer("pad_token", "<pad>", stated == TokenizerClass::Gemma);
  }
  if (settings.class_in_effect() == TokenizerClass::Qwen2) {
    roles.try_emplace("bos_token", std::nullopt);
    for (const char* role : {"eos_token", "unk_token", "pad_token"}) {
      offer(role, "<|endoftext|>", stated == TokenizerClass::Qwen2);
    }
  }
  for (const char* role : {"bos_token", "eos_token", "unk_token"}) {
    offer(role, "<|endoftext|>", stated == TokenizerClass::Gpt2 || stated == TokenizerClass::GptNeoX);
  }
  offer("bos_token", "<s>", stated == TokenizerClass::Llama);
  offer("eos_token", "</s>", stated == TokenizerClass::Llama);
  offer("unk_token", "<unk>", stated == TokenizerClass::Llama);
  return roles;
}

// In the order in which transformers gives ids to those that have none.
std::vector<AddedToken> special_tokens_in_order(TokensByRole roles, const Settings& settings) {
  std::vector<AddedToken> ordered;
  for (const char* role :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    if (const auto token = std::exchange(roles[role], std::nullopt)) ordered.push_back(*token);
  }
  for (const auto& [role, token] : roles) {
    if (token) ordered.push_back(*token);
  }
  ordered.insert(ordered.end(), settings.listed_special_tokens.begin(), settings.listed_special_tokens.end());
  return ordered;
}

void set_template_side(std::optional<bool> wanted, std::optional<int32_t> token, std::vector<int32_t>& side) {
  if (wanted == false) side.clear();
  if (wanted == true && token) side = {*token};
}

}  // namespace

void add_stated_tokens(const Settings& settings, const Vocabulary& vocabulary, Pipeline& pipeline) {
  AddedTokens tokens(vocabulary, pipeline.added_tokens);
  TokensByRole roles = with_class_defaults(settings, tokens);
  const std::vector<AddedToken> special_tokens = special_tokens_in_order(roles, settings);
  std::unordered_set<std::string> special;
  for (const AddedToken& token : special_tokens) special.insert(token.content);

  // Only added_tokens_decoder changes the flags of a token that was added before.
  for (AddedToken token : settings.described_tokens) {
    if (const AddedToken* before = tokens.find(token.content); before != nullptr && *before == token)
      continue;
    token.special |= special.contains(token.content);
    tokens.add_or_replace(std::move(token));
  }
  for (AddedToken token : settings.bare_tokens) {
    token.special = special.contains(token.content);
    token.normalized = !token.special;
    if (tokens.find(token.content) == nullptr) tokens.add_or_replace(std::move(token));
  }
  for (const AddedToken& token : special_tokens) {
    if (tokens.find(token.content) == nullptr) tokens.add_or_replace(token);
  }

  const auto id_in_role = [&](const char* role) -> std::optional<int32_t> {
    const std::optional<AddedToken>& token = roles[role];
    return token ? tokens.id_of(token->content) : std::nullopt;
  };
  for (const auto& [role, token] : roles) {
    if (token) pipeline.tokens_by_role[role] = token->content;
  }
  pipeline.tokens_by_role.insert(settings.extra_roles.begin(), settings.extra_roles.end());
  pipeline.end_token = id_in_role("eos_token");
  set_template_side(settings.add_bos_token, id_in_role("bos_token"), pipeline.prefix);
  set_template_side(settings.add_eos_token, pipeline.end_token, pipeline.suffix);
  pipeline.split_special_tokens = settings.split_special_tokens;
}

}  // namespace lockstep::text
