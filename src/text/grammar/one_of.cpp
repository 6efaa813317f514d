#include "text/grammar/one_of.h"

#include <algorithm>

#include "core/error.h"

namespace lockstep::grammar {
namespace {

bool share_no_value(const Conditions& a, const Conditions& b) {
  Conditions together = a;
  together.parts.insert(together.parts.end(), b.parts.begin(), b.parts.end());
  return together.stated_types() == 0;
}

Conditions on_property(Schema& schema, const Conditions& object, const std::string& key) {
  Conditions conditions;
  for (const OrderedJson* properties : object.values_of("properties")) {
    if (const OrderedJson* part = keyword_of(properties, key)) schema.add(*part, conditions);
  }
  return conditions;
}

bool forbids_key(const Conditions& object, const std::string& key) {
  return std::ranges::any_of(object.parts, [&](const OrderedJson* part) {
    const OrderedJson* additional = keyword_of(part, "additionalProperties");
    return additional != nullptr && *additional == false && !part->contains("patternProperties") &&
           keyword_of(keyword_of(part, "properties"), key) == nullptr;
  });
}

// Adds to `extra`, a schema, what makes an object that meets `ours` fail `theirs`. False if nothing does.
bool tell_objects_apart(Schema& schema, const Conditions& ours, const Conditions& theirs,
                        OrderedJson& extra) {
  const std::set<std::string> required = ours.required_keys();
  const auto differs_in = [&](const std::string& key) {
    return share_no_value(on_property(schema, ours, key), on_property(schema, theirs, key));
  };
  if (std::ranges::any_of(
          required, [&](const std::string& key) { return forbids_key(theirs, key) || differs_in(key); }))
    return true;
  // Pydantic does not require a tag that has a default.
  for (const OrderedJson* properties : ours.values_of("properties")) {
    for (const auto& property : properties->items()) {
      if (!differs_in(property.key()) || on_property(schema, ours, property.key()).impossible()) continue;
      extra["required"].push_back(property.key());
      return true;
    }
  }
  for (const std::string& key : theirs.required_keys()) {
    if (required.contains(key)) continue;
    extra["properties"][key] = false;
    return true;
  }
  return false;
}

}  // namespace

void rule_out_other_branches(Schema& schema, const OrderedJson& holder, size_t chosen,
                             Conditions& conditions) {
  const OrderedJson& branches = holder.at("oneOf");
  const bool is_object =
      conditions.stated_types() == kObject ||
      (conditions.stated_types() == kAnyType &&
       !(conditions.values_of("properties").empty() && conditions.required_keys().empty()));
  OrderedJson extra = {{"type", "object"}};
  bool relies_on_object = false;
  for (size_t other = 0; other < branches.size(); ++other) {
    if (other == chosen) continue;
    const Conditions theirs = schema.conditions_of(branches[other]);
    if (share_no_value(conditions, theirs)) continue;
    relies_on_object = true;
    const bool told_apart = is_object && ((theirs.stated_types() & kObject) == 0 ||
                                          tell_objects_apart(schema, conditions, theirs, extra));
    if (told_apart) continue;
    schema.refuse(
        holder, "oneOf",
        fmt::format("cannot be enforced: a value might satisfy both branch {} and branch {}. Use anyOf",
                    chosen, other));
  }
  if (relies_on_object) schema.add_new(std::move(extra), conditions);
}

}  // namespace lockstep::grammar
