#pragma once

#include "text/grammar/json_syntax.h"
#include "text/grammar/schema.h"

namespace lockstep::grammar {

// What a schema's bounds and `multipleOf` allow.
class NumberLimits {
 public:
  NumberLimits(const Schema& schema, const Conditions& conditions);

  bool allows(const OrderedJson& number) const;
  // A number with a bound is written without an exponent, and with at most six decimals.
  Expression rule(bool integer, Rules& rules, Languages& languages, JsonSyntax& syntax) const;

 private:
  struct Bound {
    long double value = 0;  // It holds any 64-bit integer exactly.
    bool exclusive = false;
  };

  Automaton integers(Languages& languages) const;
  Automaton decimals(Languages& languages) const;

  const Schema& schema_;
  const Conditions& conditions_;
  std::optional<Bound> lower_;
  std::optional<Bound> upper_;
  int64_t step_ = 0;  // From multipleOf; 0 without it.
};

}  // namespace lockstep::grammar
