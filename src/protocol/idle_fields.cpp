#include "protocol/idle_fields.h"

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"

namespace lockstep {
namespace {

const std::set<std::string> kHarmless = {"cache_salt",
                                         "guided_decoding_backend",
                                         "metadata",
                                         "prediction",
                                         "priority",
                                         "prompt_cache_key",
                                         "prompt_cache_options",
                                         "prompt_cache_retention",
                                         "request_id",
                                         "safety_identifier",
                                         "service_tier",
                                         "store",
                                         "user"};

struct Unsupported {
  const char* idle_value;  // As compact JSON. null always asks for nothing too.
  const char* expected;
};

const std::map<std::string, Unsupported> kUnsupported = {
    {"audio", {"null", "null, since only text is generated"}},
    {"chat_template",
     {"null", "null, since a request's text is never run as a template (--chat-template names one)"}},
    {"function_call", {R"("none")", "null (tool_choice has replaced it)"}},
    {"functions", {"[]", "null (tools has replaced it)"}},
    {"guided_whitespace_pattern", {"null", "null"}},
    {"include_reasoning", {"true", "true"}},
    {"kv_transfer_params", {"{}", "null"}},
    {"logits_processors", {"[]", "null"}},
    {"mm_processor_kwargs", {"{}", "null"}},
    {"modalities", {R"(["text"])", R"(["text"])"}},
    {"moderation", {"null", "null"}},
    {"return_tokens_as_token_ids", {"false", "false"}},
    {"spaces_between_special_tokens", {"true", "true"}},
    {"stream", {"false", "false"}},
    {"stream_options", {"null", "null"}},
    {"suffix", {R"("")", "null or empty"}},
    {"verbosity", {R"("medium")", R"(null or "medium")"}},
    {"vllm_xargs", {"{}", "null"}},
    {"web_search_options", {"null", "null"}},
};

}  // namespace

bool is_idle_field(const std::string& name, const OrderedJson& value) {
  const auto found = kUnsupported.find(name);
  if (found == kUnsupported.end()) return kHarmless.contains(name);
  if (!value.is_null() && json_text(value) != found->second.idle_value)
    fail("{} must be {}, found {}", name, found->second.expected, describe(value));
  return true;
}

}  // namespace lockstep
