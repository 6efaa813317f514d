#pragma once

#include "core/json.h"
#include "text/grammar/ebnf.h"

namespace lockstep::grammar {

// One place in a list of an array's items or an object's members.
struct ListEntry {
  std::string expression;
  bool required = false;
};

struct ListShape {
  std::vector<ListEntry> entries;  // In the order in which they are written.
  // Whether leaving an entry out ends the list, as in an array. Otherwise the next entry may take its place.
  bool positional = false;
  Expression further;  // What may come after the entries, any number of times.
  int64_t least = 0;   // This and the next count everything in the list.
  int64_t most = kUnbounded;
};

// Writes the rules of JSON's syntax. Every text that they match parses: in particular, white space and the
// size of numbers are bounded, and no string holds a raw control character or half of a surrogate pair.
class JsonSyntax {
 public:
  // With `compact`, the only white space is one space after each comma and colon.
  JsonSyntax(Rules& rules, Languages& languages, bool compact);

  std::string any_value();
  Expression one_of(const std::vector<const OrderedJson*>& values);
  static std::string value(const OrderedJson& value) { return string_literal(json_line(value)); }
  std::string integer();
  std::string number();
  Expression string(int64_t shortest = 0, int64_t longest = kUnbounded);
  Expression string_in(Language language);
  std::string member(const std::string& key, const std::string& value) const;
  Expression array(const ListShape& shape) { return list("[", shape, "]"); }
  Expression object(const ListShape& shape) { return list("{", shape, "}"); }

 private:
  Expression list(std::string_view open, const ListShape& shape, std::string_view close);

  Rules& rules_;
  Languages& languages_;
  std::string inner_space_;  // Just inside a bracket.
  std::string comma_;
  std::string colon_;
  std::string any_value_;  // This and the next are names of rules, once they have been needed.
  std::string rest_of_string_;
  std::map<Language, Expression> strings_;
};

}  // namespace lockstep::grammar
