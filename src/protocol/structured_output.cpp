#include "protocol/structured_output.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "protocol/json_values.h"

namespace lockstep {
namespace {

using Kind = GrammarSpec::Kind;

GrammarSpec any_object() { return {Kind::JsonSchema, R"({"type":"object"})"}; }

// vLLM also takes a schema as a text.
GrammarSpec schema_spec(const OrderedJson& schema) {
  if (schema.is_string()) return {Kind::JsonSchema, schema};
  if (!schema.is_object() && !schema.is_boolean()) expected("a JSON schema", schema);
  return {Kind::JsonSchema, json_text(schema)};
}

// By its key in structured_outputs. None for any other key.
std::optional<GrammarSpec> spec_of(std::string_view key, const OrderedJson& value) {
  if (key == "json") return schema_spec(value);
  if (key == "json_object") return truth(value) ? any_object() : GrammarSpec();
  if (key == "regex") return {{Kind::Regex, text_of(value)}};
  if (key == "grammar") {
    if (text_of(value).empty() || text_of(value).find('\0') != std::string::npos)
      expected("a grammar in EBNF", value);
    return {{Kind::Ebnf, value}};
  }
  if (key != "choice") return std::nullopt;
  if (!value.is_array() || value.empty() ||
      !std::all_of(value.begin(), value.end(), std::mem_fn(&OrderedJson::is_string)))
    expected("a list of at least one text", value);
  return {{Kind::Choice, json_text(value)}};
}

void use(GrammarSpec spec, const std::string& field, Fields& fields) {
  const bool taken = !fields.grammar_field.empty();
  if (taken && spec.constrains()) fail("cannot be given together with {}", fields.grammar_field);
  if (spec.constrains()) fields.grammar_field = field;
  if (!taken) fields.decoding.grammar = std::move(spec);
}

}  // namespace

void set_response_format(const OrderedJson& value, Fields& fields) {
  if (!value.is_object()) expected(R"(an object such as {"type": "json_object"})", value);
  const OrderedJson& type = member_of(value, "type");
  if (type != "text" && type != "json_object" && type != "json_schema")
    fail("must have the type text, json_object or json_schema, found {}", describe(type));
  for (const auto& [key, member] : value.items()) {
    if (key != "type" && !member.is_null() && (key != "json_schema" || type != "json_schema"))
      fail(
          R"(has "{}", which type {} does not take; a schema goes in json_schema.schema, with type json_schema)",
          excerpt(key), describe(type));
  }
  GrammarSpec spec = type == "json_object" ? any_object() : GrammarSpec();
  if (type == "json_schema")
    spec = named("json_schema.schema",
                 [&] { return schema_spec(member_of(member_of(value, "json_schema"), "schema")); });
  use(std::move(spec), "response_format", fields);
}

void set_structured_outputs(const OrderedJson& value, Fields& fields) {
  constexpr const char* kKind = "an object with one of json, json_object, regex, choice and grammar";
  if (!value.is_object()) expected(kKind, value);
  GrammarSpec chosen;
  bool compact = false;
  for (const auto& item : value.items()) {
    const std::string& key = item.key();
    // The last two ask for what is done anyway.
    if (item.value().is_null() || key == "disable_fallback" || key == "disable_additional_properties")
      continue;
    if (key == "disable_any_whitespace") {
      compact = named(key, [&] { return truth(item.value()); });
      continue;
    }
    std::optional<GrammarSpec> spec = named(key, [&] { return spec_of(key, item.value()); });
    if (!spec) fail("has \"{}\", which is not supported; expected {}", excerpt(key), kKind);
    if (spec->constrains() && chosen.constrains()) expected(kKind, value);
    if (spec->constrains()) chosen = std::move(*spec);
  }
  if (!chosen.constrains()) expected(kKind, value);
  chosen.compact_json = compact;
  use(std::move(chosen), "structured_outputs", fields);
}

bool set_guided_field(const std::string& name, const OrderedJson& value, Fields& fields) {
  constexpr std::string_view kPrefix = "guided_";
  if (name != "guided_json" && name != "guided_regex" && name != "guided_choice" && name != "guided_grammar")
    return false;
  if (!value.is_null())
    named(name, [&] { use(spec_of(name.substr(kPrefix.size()), value).value(), name, fields); });
  return true;
}

}  // namespace lockstep
