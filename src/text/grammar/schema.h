#pragma once

#include <deque>
#include <nlohmann/json.hpp>
#include <set>

#include "core/json.h"
#include "text/grammar/time_limit.h"

namespace lockstep::grammar {

// JSON's types, as bits. A number is an integer or a fraction.
enum Type : unsigned {
  kNull = 1,
  kBoolean = 2,
  kInteger = 4,
  kFraction = 8,
  kString = 16,
  kArray = 32,
  kObject = 64,
  kAnyType = 127
};

unsigned type_of(const OrderedJson& value);

// Null if the schema lacks the keyword.
const OrderedJson* keyword_of(const OrderedJson* schema, const std::string& keyword);

// Several schemas that one value must all satisfy. Each `$ref` and `allOf` is already replaced by the schemas
// that it names, so only the other keywords of `parts` are left to enforce.
struct Conditions {
  std::vector<const OrderedJson*> parts;
  // Each `anyOf` and `oneOf` of the parts for which no branch is chosen yet: the part, and which of the two.
  std::vector<std::pair<const OrderedJson*, std::string>> choices;

  auto operator<=>(const Conditions&) const = default;

  bool impossible() const;  // Whether a part is `false`.
  std::vector<const OrderedJson*> values_of(const std::string& keyword) const;
  unsigned stated_types() const;  // Those that `type`, `const` and `enum` leave.
  // The values that `const` and `enum` leave. None if there is neither.
  std::optional<std::vector<const OrderedJson*>> listed_values() const;
  std::set<std::string> required_keys() const;
  // The tightest of the counts under a keyword such as minLength or maxItems; 0 or kUnbounded without one.
  int64_t least(const std::string& keyword) const;
  int64_t most(const std::string& keyword) const;
};

// A JSON Schema, which is checked part by part as it is used. It must outlive what it hands out.
class Schema {
 public:
  explicit Schema(const OrderedJson& root) : root_(root) {}

  // Throws an Error that names the keyword if `part` has one that is broken or cannot be enforced.
  void add(const OrderedJson& part, Conditions& conditions);
  void add_new(OrderedJson part, Conditions& conditions) {
    add(made_.emplace_back(std::move(part)), conditions);
  }
  Conditions conditions_of(const OrderedJson& part);

  // Throws "<keyword> at <where> <problem>".
  [[noreturn]] void refuse(const OrderedJson& part, std::string_view keyword, std::string_view problem) const;
  // The same, for the first of the parts that has the keyword.
  [[noreturn]] void refuse(const Conditions& conditions, const std::string& keyword,
                           std::string_view problem) const;

  // Keys that were met and that JSON Schema does not define. It says that they constrain nothing.
  const std::set<std::string>& unknown_keys() const { return unknown_keys_; }

 private:
  void check(const OrderedJson& part);
  const OrderedJson& referenced_by(const OrderedJson& part) const;

  const OrderedJson& root_;
  std::deque<OrderedJson> made_;
  std::set<const OrderedJson*> checked_;
  std::vector<const OrderedJson*> being_added_;
  std::set<std::string> unknown_keys_;
  TimeLimit time_limit_{3};
};

}  // namespace lockstep::grammar
