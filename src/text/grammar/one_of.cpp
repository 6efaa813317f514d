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

// One for each way to choose among the branches that are still open, as in a union of unions. Where there
// are too many, some stay unchosen, which only makes them harder to tell apart.
std::vector<Conditions> cases_of(Schema& schema, const Conditions& conditions) {
  constexpr size_t kMostCases = 32;
  std::vector<Conditions> cases;
  std::vector<Conditions> open = {conditions};
  for (size_t expanded = 0; !open.empty();) {
    Conditions next = std::move(open.back());
    open.pop_back();
    if (next.choices.empty() || expanded >= kMostCases) {
      cases.push_back(std::move(next));
      continue;
    }
    const auto [holder, keyword] = next.choices.back();
    next.choices.pop_back();
    for (const OrderedJson& branch : holder->at(keyword)) schema.add(branch, open.emplace_back(next));
    expanded += holder->at(keyword).size();
  }
  return cases;
}

bool is_object(const Conditions& conditions) {
  const bool has_keys = !conditions.values_of("properties").empty() || !conditions.required_keys().empty();
  return conditions.stated_types() == kObject || (conditions.stated_types() == kAnyType && has_keys);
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
  const std::vector<Conditions> our_cases = cases_of(schema, conditions);
  OrderedJson extra = {{"type", "object"}};
  bool relies_on_object = false;
  for (size_t other = 0; other < branches.size(); ++other) {
    if (other == chosen) continue;
    for (const Conditions& theirs : cases_of(schema, schema.conditions_of(branches[other]))) {
      for (const Conditions& ours : our_cases) {
        if (share_no_value(ours, theirs)) continue;
        relies_on_object = true;
        if (is_object(ours) &&
            ((theirs.stated_types() & kObject) == 0 || tell_objects_apart(schema, ours, theirs, extra)))
          continue;
        schema.refuse(
            holder, "oneOf",
            fmt::format("cannot be enforced: a value might satisfy both branch {} and branch {}. Use anyOf",
                        chosen, other));
      }
    }
  }
  if (relies_on_object) schema.add_new(std::move(extra), conditions);
}

}  // namespace lockstep::grammar
