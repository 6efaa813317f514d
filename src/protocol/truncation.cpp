#include "protocol/truncation.h"

#include <fmt/core.h>

namespace lockstep {

bool truncate_prompt(Tokens& prompt, const Fields& fields, int64_t room, Label& label) {
  if (!fields.truncate_prompt_tokens) return false;
  const int64_t kept =
      *fields.truncate_prompt_tokens == kKeepWhatFits ? room : *fields.truncate_prompt_tokens;
  // With no room at all the request is refused later, with its true length.
  if (kept < 1 || std::ssize(prompt) <= kept) return false;
  label.add_warning(
      fmt::format("the prompt was truncated to the last {} of its {} tokens", kept, prompt.size()));
  prompt.erase(prompt.begin(), prompt.end() - kept);
  return true;
}

}  // namespace lockstep
