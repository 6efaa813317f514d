#pragma once

#include <string>
#include <string_view>

namespace lockstep {

// What the top-level keys of a request line say. They can be seen even where the line is not valid JSON, so
// that its error record can still be joined to it.
struct RequestOutline {
  // As JSON, a number with its digits as they were written. Empty if there is none, or it cannot be read.
  std::string custom_id;
  bool has_unreadable_id = false;
  bool has_prompt = false;
  bool has_body = false;
  bool has_route = false;  // A method or a url.

  // In the OpenAI Batch envelope.
  bool enveloped() const { return has_body || (has_route && !has_prompt); }
};

RequestOutline outline_request(std::string_view line);

bool is_json_object(std::string_view line);

}  // namespace lockstep
