#include "protocol/request_fields.h"

#include <nlohmann/json.hpp>

#include "protocol/idle_fields.h"
#include "protocol/json_values.h"
#include "protocol/structured_output.h"

namespace lockstep {
namespace {

void set_each(const OrderedJson& body, bool is_chat, Fields& fields) {
  for (const auto& [name, value] : body.items()) {
    const bool is_read_elsewhere = name == "prompt" || name == "messages" || name == "continuations" ||
                                   name == "model" || name == "best_of";
    if (is_read_elsewhere || is_idle_field(name, value) || set_guided_field(name, value, fields)) continue;
    const Field& field = field_named(name);
    if (field.only_chat && !is_chat && !value.is_null())
      fail("{} is for a request with messages, and this one has a prompt", name);
    if (name == "logprobs" && value.is_boolean() && !is_chat)
      fail("logprobs must be a whole number, found {}", describe(value));
    set_field(field, value, fields);
  }
  // It wins over max_tokens, wherever it stands.
  set_field(field_named("max_completion_tokens"), member_of(body, "max_completion_tokens"), fields);
}

// vLLM's width is n; in its older versions, best_of.
void settle_beam_width(const OrderedJson& best_of, Fields& fields) {
  Decoding& d = fields.decoding;
  if (!fields.use_beam_search || d.beam_width > 1) {
    if (!best_of.is_null() && best_of != d.n)
      fail("best_of must equal n, which is {}, found {}", d.n, describe(best_of));
    return;
  }
  if (d.n > kMaxBeamWidth) fail("n must be at most {} with use_beam_search, found {}", kMaxBeamWidth, d.n);
  d.beam_width = best_of.is_null()
                     ? d.n
                     : named("best_of", [&] { return within<int64_t>(whole(best_of), d.n, kMaxBeamWidth); });
  if (d.beam_width == 1) d.temperature = 0;
}

void settle_chat_fields(const OrderedJson& body, Fields& fields) {
  if (fields.echo) fail("echo must be false in a chat, found true");
  const std::optional<int64_t> alternatives = fields.chat.top_logprobs;
  if (fields.decoding.logprobs && alternatives) fields.decoding.logprobs = alternatives;
  if (!fields.decoding.logprobs && alternatives > 0 && !member_of(body, "top_logprobs").is_null())
    fail("top_logprobs needs logprobs to be true");
}

}  // namespace

Fields read_fields(const OrderedJson& body, Fields defaults, bool is_chat) {
  Fields fields = std::move(defaults);
  fields.has_seed = false;       // The flag's seed is the job's.
  fields.grammar_field.clear();  // A request's own grammar replaces the flags'.
  set_each(body, is_chat, fields);
  settle_beam_width(member_of(body, "best_of"), fields);
  check_together(fields);
  if (is_chat) settle_chat_fields(body, fields);
  return fields;
}

std::string settings_without_effect(const Fields& fields) {
  const Decoding& d = fields.decoding;
  std::string names;
  const auto note = [&](bool set, const char* name) { names += set ? fmt::format(", {}", name) : ""; };
  if (d.beam_width == 1)
    return d.length_penalty != 1 && !fields.use_beam_search
               ? "length_penalty has no effect without beam_width"
               : "";
  note(d.temperature != 0 && d.temperature != 1, "temperature");
  note(d.top_k > 0, "top_k");
  note(d.top_p != 1, "top_p");
  note(d.min_p != 0, "min_p");
  note(fields.has_seed, "seed");
  return names.empty() ? "" : "beam search draws nothing, so these have no effect: " + names.substr(2);
}

}  // namespace lockstep
