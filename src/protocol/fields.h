#pragma once

#include <functional>
#include <map>
#include <span>

#include "core/json.h"
#include "engine/decoding/request.h"

// The fields of a request other than its prompt. One table serves request lines, flags and the library.
namespace lockstep {

struct Fields {
  Decoding decoding;
  std::vector<std::string> bad_words;  // Those given as text.
  bool echo = false;
  bool add_special_tokens = true;
  bool has_seed = false;
};

// How the field's flag is written.
enum class FlagForm {
  Value,   // --top-p 0.9; --logit-bias '{"13": -5}': the field's JSON.
  Switch,  // --echo
  Texts,   // --stop END --stop "###": a list of strings.
  Ids,     // --stop-token-ids 13,198
};

struct Field {
  const char* name;
  FlagForm form;
  std::string help;  // With its default.
  // Throws an Error "must be ..., found ..." for a value of the wrong type or range.
  std::function<void(const OrderedJson& value, Fields& fields)> set;
};

std::span<const Field> request_fields();

// "--max-tokens" for "max_tokens".
std::string flag_name(std::string field);

// Throws an Error that names the field if it is unknown or its value is wrong. null sets nothing.
void set_field(const std::string& name, const OrderedJson& value, Fields& fields);

// Throws an Error for fields that are each right, but contradict one another.
void check_together(const Fields& fields);

Tokens token_list(const OrderedJson& value);

// The values of the flags, which are the defaults of a job's requests.
class FieldDefaults {
 public:
  // `text` is one use of the flag; for a Switch, "true".
  void add(const Field& field, const std::string& text);

  const Fields& fields() const { return fields_; }
  // The value of each field that was set, by name. Equal values have equal text.
  const std::map<std::string, std::string>& as_json() const { return json_; }

 private:
  Fields fields_;
  std::map<std::string, std::string> json_;
};

}  // namespace lockstep
