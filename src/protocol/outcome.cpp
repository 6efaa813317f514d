#include "protocol/outcome.h"

#include <nlohmann/json.hpp>

#include "protocol/json_values.h"

namespace lockstep {
namespace {

int64_t count_of(const OrderedJson& value) { return value.is_number_integer() ? value.get<int64_t>() : 0; }

}  // namespace

ResultCounts& ResultCounts::operator+=(const ResultCounts& more) {
  prompt_tokens += more.prompt_tokens;
  completion_tokens += more.completion_tokens;
  for (size_t i = 0; i < finishes.size(); ++i) finishes[i] += more.finishes[i];
  return *this;
}

Outcome outcome_of(const OrderedJson& result) {
  if (const OrderedJson& error = member_of(result, "error"); !error.is_null()) {
    const OrderedJson& message = member_of(error, "message");
    return {message.is_string() && !text_of(message).empty() ? text_of(message) : describe(error)};
  }
  const OrderedJson& body =
      result.contains("response") ? member_of(member_of(result, "response"), "body") : result;
  const OrderedJson& usage = member_of(body, "usage");
  ResultCounts counts{count_of(member_of(usage, "prompt_tokens")),
                      count_of(member_of(usage, "completion_tokens"))};
  if (counts.completion_tokens == 0) return {.counts = counts};
  for (const OrderedJson& choice : member_of(body, "choices")) {
    const OrderedJson& reason = member_of(choice, "finish_reason");
    for (size_t i = 0; i < kFinishReasons.size(); ++i)
      counts.finishes[i] +=
          reason.is_string() && reason.get_ref<const std::string&>() == kFinishReasons[i] ? 1 : 0;
  }
  return {.counts = counts};
}

}  // namespace lockstep
