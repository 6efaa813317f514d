#include "text/grammar/schema.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/error.h"
#include "text/grammar/languages.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMostParts = 64;
constexpr double kLargestCount = 1e9;  // A larger upper bound is as good as none.

const std::map<std::string, unsigned> kTypes = {
    {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kInteger | kFraction},
    {"string", kString}, {"array", kArray},     {"object", kObject}};

const std::set<std::string> kAnnotations = {
    "$anchor",          "$comment",      "$defs",    "$id",         "$schema",    "contentEncoding",
    "contentMediaType", "contentSchema", "default",  "definitions", "deprecated", "description",
    "discriminator",    "example",       "examples", "readOnly",    "title",      "writeOnly"};

const std::set<std::string> kNotEnforced = {
    "$dynamicRef",       "$recursiveRef",        "contains", "dependencies",
    "dependentRequired", "dependentSchemas",     "else",     "if",
    "maxContains",       "minContains",          "not",      "then",
    "unevaluatedItems",  "unevaluatedProperties"};

using Test = bool (*)(const OrderedJson&);

bool is_schema(const OrderedJson& value) { return value.is_object() || value.is_boolean(); }
bool is_text(const OrderedJson& value) { return value.is_string(); }
bool is_type_name(const OrderedJson& value) { return value.is_string() && kTypes.contains(value); }
bool is_list_of(const OrderedJson& value, Test test) {
  return value.is_array() && std::all_of(value.begin(), value.end(), test);
}

// What the values of the enforced keywords must be.
struct Form {
  std::set<std::string> keywords;
  const char* expected;
  Test test;
};

const Form kForms[] = {
    {{"type"},
     "null, boolean, integer, number, string, array or object, or a list of those",
     [](const OrderedJson& v) { return is_type_name(v) || is_list_of(v, is_type_name); }},
    {{"const"}, "a value", [](const OrderedJson&) { return true; }},
    {{"enum"}, "a list", [](const OrderedJson& v) { return v.is_array(); }},
    {{"$ref", "format", "pattern"}, "a text", is_text},
    {{"required"}, "a list of texts", [](const OrderedJson& v) { return is_list_of(v, is_text); }},
    {{"uniqueItems"}, "true or false", [](const OrderedJson& v) { return v.is_boolean(); }},
    {{"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
     "a number",
     [](const OrderedJson& v) { return v.is_number(); }},
    {{"multipleOf"}, "a number above 0", [](const OrderedJson& v) { return v.is_number() && v > 0; }},
    {{"minLength", "minItems", "minProperties"},
     "a whole number from 0 to 100000",
     [](const OrderedJson& v) { return type_of(v) == kInteger && v >= 0 && v.get<double>() <= 1e5; }},
    {{"maxLength", "maxItems", "maxProperties"},
     "a whole number from 0 up",
     [](const OrderedJson& v) { return type_of(v) == kInteger && v.get<double>() >= 0; }},
    {{"additionalItems", "additionalProperties", "propertyNames"}, "a schema", is_schema},
    {{"items"},
     "a schema or a list of schemas",
     [](const OrderedJson& v) { return is_schema(v) || is_list_of(v, is_schema); }},
    {{"allOf", "anyOf", "oneOf", "prefixItems"},
     "a list of schemas",
     [](const OrderedJson& v) { return is_list_of(v, is_schema); }},
    {{"properties", "patternProperties"},
     "an object of schemas",
     [](const OrderedJson& v) { return v.is_object() && std::all_of(v.begin(), v.end(), is_schema); }},
};

// The JSON Pointer from `from` to `part`, if that lies within it.
std::optional<std::string> path_to(const OrderedJson& part, const OrderedJson& from) {
  if (&from == &part) return "";
  if (!from.is_structured()) return std::nullopt;
  for (const auto& [key, value] : from.items()) {
    if (const auto rest = path_to(part, value)) return "/" + key + *rest;
  }
  return std::nullopt;
}

std::string percent_decoded(std::string text) {
  for (size_t at = text.find('%'); at != std::string::npos && at + 2 < text.size();
       at = text.find('%', at + 1)) {
    unsigned char byte = 0;
    if (std::from_chars(&text[at + 1], &text[at + 3], byte, 16).ptr == &text[at + 3])
      text.replace(at, 3, 1, static_cast<char>(byte));
  }
  return text;
}

bool is_false(const OrderedJson* part) {
  const OrderedJson* excluded = keyword_of(part, "not");  // check() lets only one that excludes all pass.
  return *part == false || excluded != nullptr;
}

}  // namespace

unsigned type_of(const OrderedJson& value) {
  if (!value.is_number()) return kTypes.at(value.type_name());
  return value.get<double>() == std::trunc(value.get<double>()) ? kInteger : kFraction;
}

const OrderedJson* keyword_of(const OrderedJson* schema, const std::string& keyword) {
  if (schema == nullptr) return nullptr;
  const auto found = schema->find(keyword);
  return found == schema->end() ? nullptr : &*found;
}

bool Conditions::impossible() const { return std::ranges::any_of(parts, is_false); }

std::vector<const OrderedJson*> Conditions::values_of(const std::string& keyword) const {
  std::vector<const OrderedJson*> values;
  for (const OrderedJson* part : parts) {
    if (const OrderedJson* value = keyword_of(part, keyword)) values.push_back(value);
  }
  return values;
}

unsigned Conditions::stated_types() const {
  unsigned types = impossible() ? 0U : kAnyType;
  for (const OrderedJson* stated : values_of("type")) {
    unsigned named = 0;
    for (const OrderedJson& name : *stated) named |= kTypes.at(name);  // A lone text is a list of itself.
    types &= named;
  }
  const auto values = listed_values();
  if (!values) return types;
  unsigned listed = 0;
  for (const OrderedJson* value : *values) listed |= type_of(*value);
  return types & listed;
}

std::optional<std::vector<const OrderedJson*>> Conditions::listed_values() const {
  std::optional<std::vector<const OrderedJson*>> kept;
  const auto keep_only = [&](const std::vector<const OrderedJson*>& values) {
    std::set<Json> allowed;
    for (const OrderedJson* value : values) allowed.emplace(*value);
    if (!kept) kept = values;
    // Erasing as it goes also drops a value that is listed twice.
    std::erase_if(*kept, [&](const OrderedJson* value) { return allowed.erase(Json(*value)) == 0; });
  };
  for (const OrderedJson* value : values_of("const")) keep_only({value});
  for (const OrderedJson* list : values_of("enum")) {
    std::vector<const OrderedJson*> values;
    for (const OrderedJson& value : *list) values.push_back(&value);
    keep_only(values);
  }
  return kept;
}

std::set<std::string> Conditions::required_keys() const {
  std::set<std::string> keys;
  for (const OrderedJson* list : values_of("required")) {
    for (const OrderedJson& key : *list) keys.insert(key.get<std::string>());
  }
  return keys;
}

int64_t Conditions::least(const std::string& keyword) const {
  int64_t count = 0;
  for (const OrderedJson* value : values_of(keyword)) count = std::max(count, value->get<int64_t>());
  return count;
}

int64_t Conditions::most(const std::string& keyword) const {
  int64_t count = kUnbounded;
  for (const OrderedJson* value : values_of(keyword)) {
    if (value->get<double>() <= kLargestCount) count = std::min(count, value->get<int64_t>());
  }
  return count;
}

void Schema::refuse(const OrderedJson& part, std::string_view keyword, std::string_view problem) const {
  fail("{} at #{} {}", keyword, excerpt(path_to(part, root_).value_or("")), problem);
}

void Schema::refuse(const Conditions& conditions, const std::string& keyword,
                    std::string_view problem) const {
  const auto holder = std::ranges::find_if(conditions.parts,
                                           [&](const OrderedJson* part) { return part->contains(keyword); });
  refuse(holder == conditions.parts.end() ? root_ : **holder, keyword, problem);
}

void Schema::check(const OrderedJson& part) {
  if (part.is_boolean() || !checked_.insert(&part).second) return;
  if (!part.is_object())
    refuse(part, "the schema", fmt::format("must be an object, found {}", describe(part)));
  for (const auto& [keyword, value] : part.get_ref<const OrderedJson::object_t&>()) {
    const Form* form =
        std::ranges::find_if(kForms, [&name = keyword](const Form& f) { return f.keywords.contains(name); });
    if (form != std::end(kForms)) {
      if (!form->test(value))
        refuse(part, keyword, fmt::format("must be {}, found {}", form->expected, describe(value)));
    } else if (kNotEnforced.contains(keyword)) {
      // Zod writes {"not": {}} for `false`.
      if (keyword != "not" || value != OrderedJson::object()) refuse(part, keyword, "cannot be enforced");
    } else if (!kAnnotations.contains(keyword) && !keyword.starts_with("x-")) {
      unknown_keys_.insert(keyword);
    }
  }
  const OrderedJson* id = keyword_of(&part, "$id");
  if (id != nullptr && &part != &root_ && id->is_string() && !id->get<std::string>().starts_with('#') &&
      json_text(part).find(R"("$ref")") != std::string::npos) {
    refuse(part, "$id", "changes what the references within it mean, which cannot be enforced");
  }
}

const OrderedJson& Schema::referenced_by(const OrderedJson& part) const {
  const std::string reference = part.at("$ref");
  try {
    if (reference.starts_with('#'))
      return root_.at(OrderedJson::json_pointer(percent_decoded(reference.substr(1))));
  } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch): it is refused below.
  }
  refuse(part, "$ref",
         fmt::format(R"(must point into this schema, as "#/$defs/Name" does; found "{}", which does not)",
                     excerpt(reference)));
}

void Schema::add(const OrderedJson& part, Conditions& conditions) {
  if (time_limit_.passed())
    fail("it is too intricate: translating it passes the limit of {} s", time_limit_.seconds());
  if (std::ranges::count(being_added_, &part) > 0)
    refuse(part, "$ref", "leads back to itself before it says anything");
  check(part);
  if (part == true || std::ranges::count(conditions.parts, &part) > 0) return;
  if (conditions.parts.size() == kMostParts)
    refuse(part, "allOf or $ref", fmt::format("combines more than the limit of {} schemas", kMostParts));
  conditions.parts.push_back(&part);
  being_added_.push_back(&part);
  if (part.contains("$ref")) add(referenced_by(part), conditions);
  if (const OrderedJson* all = keyword_of(&part, "allOf")) {
    for (const OrderedJson& each : *all) add(each, conditions);
  }
  being_added_.pop_back();
  for (const char* keyword : {"anyOf", "oneOf"}) {
    if (part.contains(keyword)) conditions.choices.emplace_back(&part, keyword);
  }
}

Conditions Schema::conditions_of(const OrderedJson& part) {
  Conditions conditions;
  add(part, conditions);
  return conditions;
}

}  // namespace lockstep::grammar
