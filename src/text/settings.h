#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/pipeline.h"

namespace lockstep::text {

// The classes of transformers that have defaults of their own, or that obey settings which others do not.
enum class TokenizerClass { Unstated, Gpt2, GptNeoX, Llama, Gemma, Qwen2, Other };

// What tokenizer_config.json, special_tokens_map.json and added_tokens.json say about the tokenizer beside
// them. What they leave unsaid is unset.
struct Settings {
  TokenizerClass tokenizer_class = TokenizerClass::Unstated;
  std::string class_name;
  TokenizerClass family_class = TokenizerClass::Unstated;  // The one that goes with the model's family.
  // For some families, transformers leaves a tokenizer.json's space marks alone, even with Llama's class.
  bool keeps_space_marks = false;

  std::vector<AddedToken> described_tokens;  // With their flags, from added_tokens_decoder.
  std::vector<AddedToken> bare_tokens;       // Without flags, from added_tokens.json.
  // Special tokens, which come without ids: those with a role such as "eos_token", where a null says that
  // there is none, and those in lists.
  std::map<std::string, std::optional<AddedToken>> tokens_by_role;
  std::vector<AddedToken> listed_special_tokens;
  std::map<std::string, std::string> extra_roles;  // Of listed tokens that have names, such as "image_token".

  std::optional<bool> add_bos_token;
  std::optional<bool> add_eos_token;
  std::optional<bool> add_prefix_space;
  std::optional<bool> legacy;  // Whether text after an added token gets a prefix space too.
  bool split_special_tokens = false;

  TokenizerClass class_in_effect() const {
    return tokenizer_class == TokenizerClass::Unstated ? family_class : tokenizer_class;
  }
};

Settings read_settings(const std::filesystem::path& folder, std::string_view model_type);

}  // namespace lockstep::text
