#pragma once

#include <array>

namespace lockstep {

// The files of a checkpoint that make up its tokenizer: those that are fetched, and copied on conversion.
inline constexpr std::array kTokenizerFiles = {"tokenizer.json",
                                               "tokenizer_config.json",
                                               "special_tokens_map.json",
                                               "added_tokens.json",
                                               "vocab.json",
                                               "merges.txt",
                                               "tokenizer.model",
                                               "chat_template.jinja",
                                               "chat_template.json",
                                               "additional_chat_templates/tool_use.jinja"};

// It is copied too, but from the model's folder. Chats take their defaults from it.
inline constexpr const char* kGenerationConfig = "generation_config.json";

}  // namespace lockstep
