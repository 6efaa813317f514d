#pragma once

#include "protocol/reply.h"

namespace lockstep {

// What a result line shows of one prompt.
struct PromptLabel {
  int64_t length = 0;               // In tokens.
  Tokens tokens;                    // Only with `echo` or `return_token_ids`.
  std::optional<std::string> text;  // Only with `echo`, and not for a prompt that came as ids.
};

// What a result line needs besides the engine's Results.
struct Label {
  int64_t position = 0;
  int64_t line = 0;
  std::string custom_id;  // As JSON.
  bool enveloped = false;
  std::string model;  // As the request names it, if it does.
  std::vector<PromptLabel> prompts;
  std::optional<int64_t> logprobs;
  std::optional<int64_t> prompt_logprobs;
  bool echo = false;
  bool shows_prompt_ids = false;
  bool skips_special = false;      // Whether the texts leave special tokens out.
  std::optional<ReplyForm> reply;  // Only for a chat.
  std::string warning;             // Names the settings that had no effect.
  std::string error;               // Why the request is refused, if it is.
};

}  // namespace lockstep
