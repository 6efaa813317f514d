#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "text/pipeline.h"

namespace lockstep::text {

// The classes of transformers that have defaults of their own, or that obey settings which others do not.
enum class TokenizerClass { Unstated, Gpt2, GptNeoX, Llama, Other };

// What tokenizer_config.json, special_tokens_map.json and added_tokens.json say about the tokenizer beside
// them. What they leave unsaid is unset.
struct Settings {
  TokenizerClass tokenizer_class = TokenizerClass::Unstated;
  std::string class_name;
  bool is_for_gpt2_family = false;  // Of the model, whose class counts where none is stated.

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
};

Settings read_settings(const std::filesystem::path& folder);

}  // namespace lockstep::text
