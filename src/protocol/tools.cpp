#include "protocol/tools.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "protocol/json_values.h"

namespace lockstep {
namespace {

constexpr size_t kMostTools = 1024;

const OrderedJson& function_of(const OrderedJson& tool) {
  const OrderedJson& type = member_of(tool, "type");
  if (!type.is_null() && type != "function")
    fail("has the type {}; only function is supported", describe(type));
  const OrderedJson& function = member_of(tool, "function");
  if (!member_of(function, "name").is_string())
    expected(R"({"type": "function", "function": {"name": ...}})", tool);
  const OrderedJson& parameters = member_of(function, "parameters");
  if (!parameters.is_null() && !parameters.is_object())
    fail("must have a JSON schema as its parameters, found {}", describe(parameters));
  return function;
}

const std::string& function_name(const OrderedJson* function) { return text_of(function->at("name")); }

std::vector<const OrderedJson*> functions_of(const OrderedJson& tools) {
  if (!tools.is_array()) fail("tools must be a list, found {}", describe(tools));
  if (tools.size() > kMostTools) fail("tools may hold up to {} tools, found {}", kMostTools, tools.size());
  std::vector<const OrderedJson*> functions;
  for (const OrderedJson& tool : tools) {
    const OrderedJson* function =
        named(fmt::format("tools[{}]", functions.size()), [&] { return &function_of(tool); });
    if (std::ranges::count(functions, function_name(function), function_name) > 0)
      fail("tools has two functions named \"{}\"", excerpt(function_name(function)));
    functions.push_back(function);
  }
  return functions;
}

ToolChoice choose(const OrderedJson& choice, std::vector<const OrderedJson*> offered) {
  if (choice == "none" || (choice == "auto" && offered.empty())) return {};
  if (choice == "auto") return {ToolUse::Auto, std::move(offered)};
  if (offered.empty()) fail("is {}, but there are no tools", describe(choice));
  if (choice == "required") return {ToolUse::Required, std::move(offered)};
  if (!choice.is_object()) expected("auto, none, required or a named function", choice);
  const auto among_offered = [&](const OrderedJson& tool) {
    const std::string& name = function_name(&function_of(tool));
    const auto found = std::ranges::find(offered, name, function_name);
    if (found == offered.end()) fail("names \"{}\", which is not among the tools", excerpt(name));
    return *found;
  };
  if (member_of(choice, "type") != "allowed_tools") return {ToolUse::Named, {among_offered(choice)}};
  const OrderedJson& allowed = member_of(choice, "allowed_tools");
  const OrderedJson& tools = member_of(allowed, "tools");
  if (member_of(allowed, "mode") != "required" || !tools.is_array() || tools.empty())
    fail("can enforce allowed_tools only with the mode required and at least one tool, found {}",
         describe(allowed));
  ToolChoice result{ToolUse::Required};
  for (const OrderedJson& tool : tools) result.functions.push_back(among_offered(tool));
  return result;
}

}  // namespace

std::vector<std::string> ToolChoice::names() const {
  std::vector<std::string> all(functions.size());
  std::ranges::transform(functions, all.begin(), function_name);
  return all;
}

bool ToolChoice::has_strict() const {
  return std::ranges::any_of(
      functions, [](const OrderedJson* function) { return member_of(*function, "strict") == true; });
}

std::string ToolChoice::schemas() const {
  OrderedJson all = OrderedJson::object();
  for (const OrderedJson* function : functions) {
    // As for OpenAI, a function without parameters takes none.
    OrderedJson schema = member_of(*function, "parameters");
    if (schema.empty()) schema = {{"properties", OrderedJson::object()}};
    if (!schema.contains("type")) schema["type"] = "object";
    if (schema["type"] != "object")
      fail("tools: the parameters of \"{}\" must be of type object, found {}",
           excerpt(function_name(function)), describe(schema["type"]));
    all[function_name(function)] = std::move(schema);
  }
  return json_text(all);
}

ToolChoice read_tool_choice(const ChatFields& fields) {
  std::vector<const OrderedJson*> offered;
  if (fields.tools) offered = functions_of(*fields.tools);
  return named("tool_choice", [&] {
    return choose(fields.tool_choice ? *fields.tool_choice : OrderedJson("auto"), std::move(offered));
  });
}

}  // namespace lockstep
