#pragma once

#include "protocol/tools.h"
#include "text/tokenizer.h"

namespace lockstep {

// How to read what the model wrote in answer to a chat.
struct ReplyForm {
  Reasoning reasoning = Reasoning::None;
  ToolUse tool_use = ToolUse::None;
  std::vector<std::string> tool_names;
  bool several_calls = true;
  bool constrained = false;  // By a grammar, so every character of the answer counts.
  bool continues = false;    // A message that the prompt began.
};

struct ToolCall {
  std::string name;
  std::string arguments;  // JSON, as the model wrote it.
};

struct Reply {
  std::optional<std::string> content;  // None beside calls, or if the output ended within the reasoning.
  std::optional<std::string> reasoning;
  std::vector<ToolCall> calls;
};

// `skips_special` says whether the completion's text was made without special tokens.
Reply read_reply(const Completion& completion, const ReplyForm& form, const Tokenizer& tokenizer,
                 bool skips_special);

}  // namespace lockstep
