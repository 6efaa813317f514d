#include "text/grammar/schema_rules.h"

#include <algorithm>

#include "core/error.h"
#include "text/grammar/formats.h"
#include "text/grammar/numbers.h"
#include "text/grammar/one_of.h"
#include "text/grammar/regex.h"

namespace lockstep::grammar {
namespace {

constexpr int kDeepestNesting = 200;
constexpr int64_t kMostUniqueItems = 128;

// A schema without `type` allows every type, but one that uses a type's keywords is about that type.
const std::pair<unsigned, std::vector<std::string>> kKeywordsOfTypes[] = {
    {kObject,
     {"properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties",
      "maxProperties"}},
    {kArray, {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"}},
    {kString, {"pattern", "format", "minLength", "maxLength"}},
    {kInteger | kFraction, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}}};

// One of the keywords that apply to any of these types, or empty if there is none.
std::string keyword_for(unsigned types, const Conditions& conditions) {
  for (const auto& [type, keywords] : kKeywordsOfTypes) {
    for (const std::string& keyword : keywords) {
      if ((type & types) != 0 && !conditions.values_of(keyword).empty()) return keyword;
    }
  }
  return "";
}

unsigned intended_types(const Conditions& conditions) {
  if (conditions.stated_types() != kAnyType) return conditions.stated_types();
  unsigned types = 0;
  for (const auto& entry : kKeywordsOfTypes)
    types |= keyword_for(entry.first, conditions).empty() ? 0 : entry.first;
  return types == 0 ? kAnyType : types;
}

// Drafts before 2020 wrote prefixItems as a list under `items`, and the rest under additionalItems.
const OrderedJson* leading_items(const OrderedJson* part) {
  const OrderedJson* items = keyword_of(part, "items");
  return items != nullptr && items->is_array() ? items : keyword_of(part, "prefixItems");
}

const OrderedJson* later_items(const OrderedJson* part) {
  const OrderedJson* items = keyword_of(part, "items");
  return items != nullptr && items->is_array() ? keyword_of(part, "additionalItems") : items;
}

class SchemaRules {
 public:
  SchemaRules(Schema& schema, Rules& rules, Languages& languages, JsonSyntax& syntax)
      : schema_(schema), rules_(rules), languages_(languages), syntax_(syntax) {}

  // The name of the rule for values that meet the conditions.
  Expression rule(const Conditions& conditions) {
    const auto [entry, is_new] = known_.try_emplace(conditions);
    Known& known = entry->second;
    if (!is_new) {
      if (!known.done && !known.name) known.name = rules_.reserve();  // The schema is recursive.
      return known.name;
    }
    if (++depth_ > kDeepestNesting)
      fail("the schema's references nest deeper than the limit of {}", kDeepestNesting);
    const Expression body = conditions.choices.empty() ? values(conditions) : branches(conditions);
    --depth_;
    known.done = true;
    if (!known.name) return known.name = body ? Expression(rules_.add(*body)) : std::nullopt;
    if (!body)
      schema_.refuse(*conditions.parts[0], "the schema", "refers to itself, and no value satisfies it");
    rules_.define(*known.name, *body);
    return known.name;
  }

 private:
  struct Known {
    Expression name;
    bool done = false;
  };

  Expression branches(Conditions conditions) {
    const auto [holder, keyword] = conditions.choices.back();
    conditions.choices.pop_back();
    std::vector<Expression> options;
    for (const OrderedJson& branch : holder->at(keyword)) {
      Conditions chosen = conditions;
      schema_.add(branch, chosen);
      if (keyword == "oneOf") rule_out_other_branches(schema_, *holder, options.size(), chosen);
      options.push_back(rule(chosen));
    }
    return any_of(options);
  }

  Expression values(const Conditions& conditions) {
    if (const auto listed = allowed_values(conditions)) return syntax_.one_of(*listed);
    std::vector<Expression> options;
    const unsigned types = intended_types(conditions);
    if (types == kAnyType && keyword_for(kAnyType, conditions).empty()) return syntax_.any_value();
    if ((types & kObject) != 0) options.push_back(object(conditions));
    if ((types & kArray) != 0) options.push_back(array(conditions));
    if ((types & kString) != 0) options.push_back(string(conditions));
    if ((types & kInteger) != 0)
      options.push_back(
          NumberLimits(schema_, conditions).rule((types & kFraction) == 0, rules_, languages_, syntax_));
    if ((types & kBoolean) != 0) options.emplace_back(R"("true" | "false")");
    if ((types & kNull) != 0) options.emplace_back(R"("null")");
    return any_of(options);
  }

  // Those of the values of `const` and `enum` that the other keywords allow. None if there is neither.
  std::optional<std::vector<const OrderedJson*>> allowed_values(const Conditions& conditions) {
    auto listed = conditions.listed_values();
    if (!listed) return listed;
    const unsigned types = conditions.stated_types();
    if (const std::string keyword = keyword_for(types & (kObject | kArray), conditions); !keyword.empty())
      schema_.refuse(conditions, keyword, "cannot be enforced beside a const or enum of objects or arrays");
    const Language texts = (types & kString) != 0 ? string_language(conditions) : Languages::kNothing;
    std::erase_if(*listed, [&](const OrderedJson* value) {
      if ((type_of(*value) & types) == 0) return true;
      if (value->is_number()) return !NumberLimits(schema_, conditions).allows(*value);
      return value->is_string() && !languages_.matches(texts, value->get<std::string>());
    });
    return listed;
  }

  Language pattern(const Conditions& where, const std::string& keyword, const std::string& regex,
                   RegexReading reading = RegexReading::Narrow) {
    const auto known = patterns_.find({regex, reading});
    if (known != patterns_.end()) return known->second;
    try {
      return patterns_[{regex, reading}] = parse_regex(languages_, regex, RegexMatch::Anywhere, reading);
    } catch (const Error& error) {
      schema_.refuse(where, keyword, fmt::format("is refused: {}", error.what()));
    }
  }

  Language shape_of_string(const Conditions& conditions) {
    std::vector<Language> all;
    for (const OrderedJson* regex : conditions.values_of("pattern"))
      all.push_back(pattern(conditions, "pattern", *regex));
    for (const OrderedJson* format : conditions.values_of("format")) {
      if (is_free_format(format->get<std::string>())) continue;
      const std::optional<std::string> regex = regex_of_format(format->get<std::string>());
      if (!regex)
        schema_.refuse(conditions, "format",
                       fmt::format("is {}, which cannot be enforced", describe(*format)));
      all.push_back(pattern(conditions, "format", "^(" + *regex + ")$"));
    }
    return languages_.both(all);
  }

  Language string_language(const Conditions& conditions, int64_t longest = kUnbounded) {
    const Language length =
        languages_.repeat(languages_.one_of(CharSet::all()), conditions.least("minLength"),
                          std::min(longest, conditions.most("maxLength")));
    return languages_.both({shape_of_string(conditions), length});
  }

  Expression string(const Conditions& conditions) {
    const int64_t longest = conditions.most("maxLength");
    const Language shape = shape_of_string(conditions);
    if (shape == Languages::kAnything) return syntax_.string(conditions.least("minLength"), longest);
    try {
      // Counting to Pydantic's 2,083 characters for a URL would take too many states.
      constexpr int64_t kLongestCountedUri = 200;
      const auto formats = conditions.values_of("format");
      const bool is_long_uri = longest != kUnbounded && !formats.empty() && *formats[0] == "uri";
      return syntax_.string_in(string_language(conditions, is_long_uri ? kLongestCountedUri : kUnbounded));
    } catch (const Error& error) {
      schema_.refuse(conditions, conditions.values_of("pattern").empty() ? "format" : "pattern",
                     fmt::format("cannot be enforced{}: {}",
                                 longest == kUnbounded ? "" : " beside this maxLength", error.what()));
    }
  }

  Conditions on_item(const Conditions& array, size_t index) {
    Conditions conditions;
    for (const OrderedJson* part : array.parts) {
      const OrderedJson* leading = leading_items(part);
      const OrderedJson* item =
          leading != nullptr && index < leading->size() ? &leading->at(index) : later_items(part);
      if (item != nullptr) schema_.add(*item, conditions);
    }
    return conditions;
  }

  Expression array(const Conditions& conditions) {
    ListShape shape{
        .positional = true, .least = conditions.least("minItems"), .most = conditions.most("maxItems")};
    size_t leading = 0;
    for (const OrderedJson* part : conditions.parts) {
      if (const OrderedJson* items = leading_items(part)) leading = std::max(leading, items->size());
    }
    const bool unique = std::ranges::any_of(conditions.values_of("uniqueItems"),
                                            [](const OrderedJson* v) { return *v == true; });
    if (unique && shape.most > 1) return unique_array(conditions, leading, shape);
    for (size_t index = 0; index < leading; ++index) {
      const Expression item = rule(on_item(conditions, index));
      if (!item) return syntax_.array(shape);
      shape.entries.push_back({*item});
    }
    shape.further = rule(on_item(conditions, leading));
    return syntax_.array(shape);
  }

  // Items that come in the order of their enum cannot repeat.
  Expression unique_array(const Conditions& conditions, size_t leading, ListShape shape) {
    const Conditions item = on_item(conditions, 0);
    const auto listed = leading == 0 && item.choices.empty() ? allowed_values(item) : std::nullopt;
    if (!listed || std::ssize(*listed) > kMostUniqueItems) {
      schema_.refuse(
          conditions, "uniqueItems",
          fmt::format("can be enforced only for items from an enum of up to {} values", kMostUniqueItems));
    }
    shape.positional = false;
    for (const OrderedJson* value : *listed) shape.entries.push_back({JsonSyntax::value(*value)});
    return syntax_.array(shape);
  }

  // The keys that propertyNames allows.
  Language key_language(const Conditions& object) {
    Conditions names;
    for (const OrderedJson* part : object.values_of("propertyNames")) schema_.add(*part, names);
    if (!names.choices.empty())
      schema_.refuse(object, "propertyNames", "cannot be enforced with anyOf or oneOf in it");
    const auto listed = allowed_values(names);
    if (!listed) return (names.stated_types() & kString) != 0 ? string_language(names) : Languages::kNothing;
    std::vector<Language> keys;
    for (const OrderedJson* key : *listed) {
      if (key->is_string()) keys.push_back(languages_.literal(key->get<std::string>()));
    }
    return languages_.either(keys);
  }

  // The conditions on a member's value. `key` is null for one that no `properties` names, and `matches` says
  // whether a regex of patternProperties matches the key.
  Conditions on_member(const Conditions& object, const std::string* key,
                       const std::function<bool(const std::string&)>& matches) {
    Conditions conditions;
    for (const OrderedJson* part : object.parts) {
      const OrderedJson* named = key != nullptr ? keyword_of(keyword_of(part, "properties"), *key) : nullptr;
      if (named != nullptr) schema_.add(*named, conditions);
      bool is_additional = named == nullptr;
      if (const OrderedJson* patterns = keyword_of(part, "patternProperties")) {
        for (const auto& [regex, value] : patterns->items()) {
          if (matches(regex)) schema_.add(value, conditions);
          is_additional = is_additional && !matches(regex);
        }
      }
      const OrderedJson* additional = keyword_of(part, "additionalProperties");
      if (is_additional && additional != nullptr) schema_.add(*additional, conditions);
    }
    return conditions;
  }

  // The keys under `properties` in their order, and then the other required ones.
  static std::vector<std::string> named_keys(const Conditions& object) {
    std::vector<std::string> keys;
    std::set<std::string> seen;
    const auto note = [&](const std::string& key) {
      if (seen.insert(key).second) keys.push_back(key);
    };
    for (const OrderedJson* properties : object.values_of("properties")) {
      for (const auto& property : properties->items()) note(property.key());
    }
    for (const OrderedJson* required : object.values_of("required"))
      std::for_each(required->begin(), required->end(), note);
    return keys;
  }

  // Members under other keys than the named ones. Where `properties` lists what is wanted, others are written
  // only if the schema asks for them, though JSON Schema allows them by default.
  Expression other_member(const Conditions& object, const std::vector<std::string>& named) {
    std::set<std::string> regexes;
    for (const OrderedJson* patterns : object.values_of("patternProperties")) {
      for (const auto& entry : patterns->items()) regexes.insert(entry.key());
    }
    // A key is written if it matches just one regex, or none.
    const auto member = [&](const std::string* matched) -> Expression {
      const Expression value = rule(on_member(object, nullptr, [&](const std::string& regex) {
        return matched != nullptr && regex == *matched;
      }));
      if (!value) return std::nullopt;
      std::vector<Language> taken;
      taken.reserve(named.size());
      for (const std::string& key : named) taken.push_back(languages_.literal(key));
      for (const std::string& regex : regexes) {
        if (&regex != matched)
          taken.push_back(pattern(object, "patternProperties", regex, RegexReading::Wide));
      }
      const Language keys = languages_.both(
          {key_language(object), languages_.all_but(languages_.either(taken)),
           matched != nullptr ? pattern(object, "patternProperties", *matched) : Languages::kAnything});
      const Expression key = keys == Languages::kAnything ? syntax_.string() : syntax_.string_in(keys);
      return key ? Expression(syntax_.member(*key, *value)) : std::nullopt;
    };
    std::vector<Expression> options;
    options.reserve(regexes.size() + 1);
    for (const std::string& regex : regexes) options.push_back(member(&regex));
    const bool lists_keys = !object.values_of("properties").empty() || !regexes.empty();
    if (!lists_keys || !object.values_of("additionalProperties").empty()) options.push_back(member(nullptr));
    const Expression any = any_of(options);
    return any ? Expression(rules_.add(*any)) : std::nullopt;
  }

  Expression object(const Conditions& conditions) {
    ListShape shape{.least = conditions.least("minProperties"), .most = conditions.most("maxProperties")};
    const std::set<std::string> required = conditions.required_keys();
    const std::vector<std::string> keys = named_keys(conditions);
    const Language allowed_keys = key_language(conditions);
    for (const std::string& key : keys) {
      const Conditions on_value = on_member(conditions, &key, [&](const std::string& regex) {
        return languages_.matches(pattern(conditions, "patternProperties", regex, RegexReading::Wide), key);
      });
      const Expression value = languages_.matches(allowed_keys, key) ? rule(on_value) : std::nullopt;
      if (!value && required.contains(key)) return std::nullopt;
      if (value)
        shape.entries.push_back({syntax_.member(JsonSyntax::value(key), *value), required.contains(key)});
    }
    shape.further = other_member(conditions, keys);
    // Such keys may repeat, and then count as one.
    if (shape.further && shape.least > std::ssize(required) + 1)
      schema_.refuse(conditions, "minProperties",
                     "cannot be enforced for keys that the model chooses, beyond the first");
    return syntax_.object(shape);
  }

  Schema& schema_;
  Rules& rules_;
  Languages& languages_;
  JsonSyntax& syntax_;
  std::map<Conditions, Known> known_;
  std::map<std::pair<std::string, RegexReading>, Language> patterns_;
  int depth_ = 0;
};

}  // namespace

std::string add_schema_rules(const OrderedJson& schema, Rules& rules, Languages& languages,
                             JsonSyntax& syntax, std::set<std::string>& unknown_keys) {
  Schema parts(schema);
  const Expression root = SchemaRules(parts, rules, languages, syntax).rule(parts.conditions_of(schema));
  if (!root)
    fail(
        "no value satisfies the schema: its keywords contradict each other, or leave only values that are "
        "never written, such as a uri that is not http or an integer past 64 bits");
  unknown_keys.insert(parts.unknown_keys().begin(), parts.unknown_keys().end());
  return *root;
}

}  // namespace lockstep::grammar
