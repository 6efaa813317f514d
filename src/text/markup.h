#pragma once

#include <string_view>

// How chat models set their reasoning and their tool calls apart from their answer. Grammars write these
// forms, and results are read by them.
namespace lockstep {

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";
inline constexpr std::string_view kAfterThinking = "\n\n";
inline constexpr std::string_view kCallOpen = "<tool_call>";
inline constexpr std::string_view kCallClose = "</tool_call>";

// gpt-oss writes messages such as <|start|>assistant<|channel|>analysis<|message|>...<|end|>. The prompt
// holds the first one's <|start|>assistant.
inline constexpr std::string_view kMessageStart = "<|start|>";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kMessageBody = "<|message|>";
inline constexpr std::string_view kMessageEnd = "<|end|>";

enum class Reasoning {
  None,
  MayOpen,   // The output may begin with <think>.
  Opened,    // The prompt ends with <think>.
  Channels,  // gpt-oss's form.
};

enum class CallForm {
  Json,    // Llama 3's: all of the answer is {"name": ..., "parameters": ...}.
  Tagged,  // <tool_call>{"name": ..., "arguments": ...}</tool_call>, which may repeat.
};

}  // namespace lockstep
