#pragma once

#include "text/grammar/schema.h"

namespace lockstep::grammar {

// A value must satisfy exactly one branch of a `oneOf`, which a grammar cannot count. So this tightens
// `conditions`, which already hold branch `chosen` of `holder`'s oneOf, until every other branch is sure to
// fail: by its type, by its listed values, or by one property. Throws an Error if it finds no such way.
void rule_out_other_branches(Schema& schema, const OrderedJson& holder, size_t chosen,
                             Conditions& conditions);

}  // namespace lockstep::grammar
