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
  int64_t position = 0;  // This and the next are as in InputLine.
  int64_t place = 0;
  int64_t line = 0;
  std::string custom_id;  // As JSON.
  std::string metadata;   // As JSON, or empty.
  bool enveloped = false;
  std::string model;  // As the request names it, if it does.
  std::vector<PromptLabel> prompts;
  std::vector<Completion> continuations;  // Their texts and tokens, if the request scores any.
  std::optional<int64_t> logprobs;
  std::optional<int64_t> prompt_logprobs;
  bool echo = false;
  bool shows_prompt_ids = false;
  bool skips_special = false;      // Whether the texts leave special tokens out.
  std::optional<ReplyForm> reply;  // Only for a chat.
  bool open_ended = false;         // A chat without max_tokens.
  std::string warning;             // Names the settings that had no effect.
  std::string error;               // Why the request is refused, if it is.

  // A scored request counts its prompt once, and its continuations as more prompt.
  int64_t prompt_tokens() const {
    int64_t count = 0;
    for (const PromptLabel& prompt : prompts) count += prompt.length;
    for (const Completion& continuation : continuations) count += std::ssize(continuation.tokens);
    return count;
  }

  void add_warning(const std::string& more) {
    if (warning.find(more) == std::string::npos) warning += (warning.empty() ? "" : "; ") + more;
  }
};

}  // namespace lockstep
