#include "protocol/messages.h"

#include <nlohmann/json.hpp>

#include "protocol/json_values.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

OrderedJson text_part(const OrderedJson& part) {
  if (part.is_string()) return {{"type", "text"}, {"text", part}};
  const OrderedJson& type = member_of(part, "type");
  if (type != "text" && type != "refusal")
    fail("has the type {}; only text parts are supported", describe(type));
  const char* key = type == "text" ? "text" : "refusal";
  return {{"type", "text"}, {"text", named(key, [&] { return text_of(member_of(part, key)); })}};
}

OrderedJson content_of(const OrderedJson& content) {
  if (content.is_string()) {
    text::check_utf8(text_of(content), "has a text that");  // The C++ library can pass any bytes.
    return content;
  }
  if (!content.is_array()) expected("a text or a list of text parts", content);
  OrderedJson parts = OrderedJson::array();
  for (const OrderedJson& part : content)
    parts.push_back(named(fmt::format("part {}", parts.size()), [&] { return text_part(part); }));
  return parts.empty() ? "" : parts;
}

// OpenAI holds a call's arguments as a text of JSON, and templates take an object.
OrderedJson calls_of(OrderedJson calls) {
  if (!calls.is_array()) expected("a list", calls);
  for (OrderedJson& call : calls) {
    if (!member_of(call, "function").is_object())
      fail("must hold calls of functions, found {}", describe(call));
    OrderedJson& arguments = call["function"]["arguments"];
    if (arguments.is_null() || (arguments.is_string() && text_of(arguments).empty()))
      arguments = OrderedJson::object();
    if (arguments.is_string()) arguments = parse_ordered_json(text_of(arguments), "has broken arguments");
  }
  return calls;
}

OrderedJson message_of(const OrderedJson& given) {
  if (!given.is_object()) expected("an object with a role and content", given);
  named("role", [&] { text_of(member_of(given, "role")); });
  OrderedJson message = OrderedJson::object();
  auto& members = message.get_ref<OrderedJson::object_t&>();
  members.reserve(given.size());
  for (const auto& item : given.items()) {
    const std::string& key = item.key();
    const OrderedJson& value = item.value();
    if (value.is_null() || (key == "tool_calls" && value == OrderedJson::array())) continue;
    if (key == "audio") fail("has audio; only text is supported");
    if (key == "function_call") fail("has function_call, which tool_calls has replaced");
    members.emplace_back(
        key, named(key, [&] {
          return key == "content" ? content_of(value) : key == "tool_calls" ? calls_of(value) : value;
        }));
  }
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (!message.contains(name)) continue;
    const OrderedJson reasoning = message[name];
    if (!message.contains("thinking")) message["thinking"] = reasoning;
    message["reasoning_content"] = reasoning;
    break;
  }
  if (!message.contains("content") && message.contains("refusal"))
    message["content"] = content_of(given.at("refusal"));
  if (!message.contains("content") && !message.contains("tool_calls") &&
      !message.contains("reasoning_content"))
    fail("has neither content nor tool_calls");
  return message;
}

}  // namespace

OrderedJson messages_for_template(const OrderedJson& messages) {
  if (!messages.is_array() || messages.empty())
    fail("messages must be a list of at least one message, found {}", describe(messages));
  OrderedJson all = OrderedJson::array();
  for (const OrderedJson& message : messages)
    all.push_back(named(fmt::format("messages[{}]", all.size()), [&] { return message_of(message); }));
  return all;
}

}  // namespace lockstep
