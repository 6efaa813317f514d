#include "compat/gptj_rules.h"

#include <algorithm>

namespace lockstep {

void GptjRules::add_edits(const History& history, std::vector<LogitEdit>& edits) const {
  if (presence_penalty == 0) return;
  Tokens present;
  history.copy_to(present, 0, history.size());
  std::ranges::sort(present);
  present.erase(std::unique(present.begin(), present.end()), present.end());
  for (const int32_t token : present) edits.push_back({token, 1, -presence_penalty});
}

bool GptjRules::stops(const History& history) const {
  return std::ranges::any_of(stop_phrases, [&](const Tokens& phrase) { return ends_with(history, phrase); });
}

}  // namespace lockstep
