#include "text/settings.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/formats.h"

namespace lockstep::text {
namespace {

// Passes the file's object to `read`, if there is such a file.
void read_if_present(const std::filesystem::path& path, const std::function<void(const Json&)>& read) {
  if (!is_present(path)) return;
  naming_file(path, [&] {
    const Json object = read_json_file(path, kMaxFileBytes);
    if (!object.is_object()) fail("expected an object; found {}", describe(object));
    read(object);
  });
}

TokenizerClass class_named(std::string_view name) {
  if (name.ends_with("Fast")) name.remove_suffix(4);
  if (name == "GPT2Tokenizer" || name == "CodeGenTokenizer") return TokenizerClass::Gpt2;
  if (name == "GPTNeoXTokenizer") return TokenizerClass::GptNeoX;
  if (name == "LlamaTokenizer" || name == "CodeLlamaTokenizer") return TokenizerClass::Llama;
  if (name == "GemmaTokenizer") return TokenizerClass::Gemma;
  if (name == "Qwen2Tokenizer") return TokenizerClass::Qwen2;
  return TokenizerClass::Other;
}

struct FamilyHabits {
  std::string_view model_type;
  TokenizerClass tokenizer_class;
  bool keeps_space_marks = false;
};

constexpr FamilyHabits kFamilies[] = {
    {"gpt2", TokenizerClass::Gpt2},
    {"gptj", TokenizerClass::Gpt2},
    {"codegen", TokenizerClass::Gpt2},
    {"opt", TokenizerClass::Gpt2},
    {"gpt_bigcode", TokenizerClass::Gpt2},
    {"granite", TokenizerClass::Gpt2},
    {"mistral", TokenizerClass::Llama, true},
    {"phi3", TokenizerClass::Llama, true},
    {"gemma2", TokenizerClass::Gemma, true},
    {"gemma3_text", TokenizerClass::Gemma, true},
    {"qwen2", TokenizerClass::Qwen2},
    {"qwen3", TokenizerClass::Qwen2},
    {"bloom", TokenizerClass::Other},
    {"falcon", TokenizerClass::Other},
    {"smollm3", TokenizerClass::Other},
    {"ministral", TokenizerClass::Llama, true},
    {"ministral3", TokenizerClass::Llama, true},
};

std::optional<bool> stated_flag(const Json& config, const char* key) {
  if (optional_field(config, key).is_null()) return std::nullopt;
  return flag_field(config, key, false);
}

// A special token is named by its text, or by an object with its flags.
AddedToken read_special_token(const Json& name) {
  if (name.is_string()) return {.content = name, .special = true};
  if (!name.is_object()) fail("expected text or an object for a special token; found {}", describe(name));
  Json token = name;
  token["special"] = true;
  return read_added_token(token, 0);
}

void read_special_tokens(const Json& object, Settings& settings) {
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    if (key == "additional_special_tokens" || key == "extra_special_tokens") {
      for (const auto& item : value.items()) {
        settings.listed_special_tokens.push_back(read_special_token(item.value()));
        if (value.is_object())
          settings.extra_roles[item.key()] = settings.listed_special_tokens.back().content;
      }
    } else if (key.ends_with("_token") && value.is_null()) {
      settings.tokens_by_role[key] = std::nullopt;
    } else if (key.ends_with("_token") && (value.is_string() || value.is_object())) {
      settings.tokens_by_role[key] = read_special_token(value);
    }
  }
}

void read_config(const Json& config, Settings& settings) {
  if (const Json& files = optional_field(config, "fast_tokenizer_files"); !files.empty()) {
    fail("fast_tokenizer_files is {}; expected none, since only tokenizer.json is read", describe(files));
  }
  if (!optional_field(config, "tokenizer_class").is_null()) {
    settings.class_name = string_field(config, "tokenizer_class");
    settings.tokenizer_class = class_named(settings.class_name);
  }
  for (const auto& item : optional_field(config, "added_tokens_decoder").items()) {
    const int32_t id = read_token_id(parse_json(item.key(), "a token id"));
    settings.described_tokens.push_back(read_added_token(item.value(), id));
  }
  read_special_tokens(config, settings);
  settings.add_bos_token = stated_flag(config, "add_bos_token");
  settings.add_eos_token = stated_flag(config, "add_eos_token");
  settings.add_prefix_space = stated_flag(config, "add_prefix_space");
  settings.legacy = stated_flag(config, "legacy");
  settings.split_special_tokens = flag_field(config, "split_special_tokens", false);
}

}  // namespace

Settings read_settings(const std::filesystem::path& folder, std::string_view model_type) {
  Settings settings;
  if (const auto* family = std::ranges::find(kFamilies, model_type, &FamilyHabits::model_type);
      family != std::end(kFamilies)) {
    settings.family_class = family->tokenizer_class;
    settings.keeps_space_marks = family->keeps_space_marks;
  }
  bool has_decoder = false;
  read_if_present(folder / "tokenizer_config.json", [&](const Json& config) {
    read_config(config, settings);
    has_decoder = config.contains("added_tokens_decoder");
  });
  // added_tokens_decoder replaced these two files, and transformers does not open them where it is present.
  if (!has_decoder) {
    read_if_present(folder / "special_tokens_map.json",
                    [&](const Json& names) { read_special_tokens(names, settings); });
    read_if_present(folder / "added_tokens.json", [&](const Json& ids_by_token) {
      for (const auto& [content, id] : ids_by_token.get_ref<const Json::object_t&>()) {
        settings.bare_tokens.push_back({.id = read_token_id(id), .content = content});
      }
    });
  }
  std::ranges::stable_sort(settings.described_tokens, {}, &AddedToken::id);
  std::ranges::stable_sort(settings.bare_tokens, {}, &AddedToken::id);
  return settings;
}

}  // namespace lockstep::text
