#pragma once

#include <string>
#include <string_view>

namespace lockstep {

// What a quick scan of a request line's top-level keys finds. The scan also works on a line that is not valid
// JSON, so that the error result for such a line can still carry its custom_id.
struct RequestOutline {
  // As JSON text: a quoted string, or a number exactly as written. Empty if absent, null or unreadable.
  std::string custom_id;
  bool has_unreadable_id = false;
  std::string_view metadata;  // An object as it is written, beside the body or in it; otherwise empty.
  bool has_prompt = false;
  bool has_messages = false;  // Beside the body or in it.
  bool has_body = false;
  bool has_route = false;  // A method or a url.

  // Whether the line has the OpenAI Batch form, which wraps the request: {"method", "url", "body": {...}}.
  bool enveloped() const { return has_body || (has_route && !has_prompt && !has_messages); }
};

RequestOutline outline_request(std::string_view line);

bool is_json_object(std::string_view line);

}  // namespace lockstep
