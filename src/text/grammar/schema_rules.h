#pragma once

#include <set>

#include "text/grammar/json_syntax.h"

namespace lockstep::grammar {

// Adds rules that match only JSON which is valid under `schema`, and returns the first of them. Throws an
// Error that names any keyword which is broken or cannot be enforced. Keys that JSON Schema does not define
// are added to `unknown_keys`.
//
// XGrammar has a translation of its own, but it lets invalid values through: it drops the keywords beside
// $ref, anyOf and enum, most of allOf, and a length beside a pattern, and it allows raw control characters in
// a string of bounded length.
std::string add_schema_rules(const OrderedJson& schema, Rules& rules, Languages& languages,
                             JsonSyntax& syntax, std::set<std::string>& unknown_keys);

}  // namespace lockstep::grammar
