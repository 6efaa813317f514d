#pragma once

#include "protocol/fields.h"

namespace lockstep {

enum class ToolUse { None, Auto, Required, Named };

// What a request's `tools` and `tool_choice` come to.
struct ToolChoice {
  ToolUse use = ToolUse::None;
  std::vector<const OrderedJson*> functions;  // Those that may be called; they point into the fields.

  bool forced() const { return use == ToolUse::Required || use == ToolUse::Named; }
  std::vector<std::string> names() const;
  bool has_strict() const;
  std::string schemas() const;  // As GrammarSpec::tools.
};

// Throws an Error that names what is wrong with either field.
ToolChoice read_tool_choice(const ChatFields& fields);

}  // namespace lockstep
