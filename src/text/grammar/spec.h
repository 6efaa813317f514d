#pragma once

#include <compare>
#include <string>

#include "text/markup.h"

namespace lockstep {

// What an output must look like, as a request states it. With both an answer and tools, either may be
// written.
struct GrammarSpec {
  enum class Kind { None, JsonSchema, Regex, Choice, Ebnf };

  Kind kind = Kind::None;  // Of the answer.
  std::string source;      // For a choice, a JSON list of texts.
  bool compact_json = false;
  std::string tools;  // Empty, or a JSON object from each tool's name to the schema of its arguments.
  CallForm call_form = CallForm::Json;
  bool several_calls = false;
  Reasoning reasoning = Reasoning::None;  // Free text of this form comes first.

  bool constrains() const { return kind != Kind::None || !tools.empty(); }
  auto operator<=>(const GrammarSpec&) const = default;
};

}  // namespace lockstep
