#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "core/json.h"
#include "engine/decoding/request.h"

// The fields of a request other than its prompt or messages. One table serves request lines, flags and the
// library.
namespace lockstep {

using SharedJson = std::shared_ptr<const OrderedJson>;  // Null where the field is not given.

struct ChatFields {
  SharedJson tools;
  SharedJson tool_choice;
  SharedJson documents;
  SharedJson template_kwargs;
  std::string reasoning_effort;
  bool parallel_tool_calls = true;
  std::optional<bool> add_generation_prompt;  // Unset: unless the final message is continued.
  bool continue_final_message = false;
  std::optional<int64_t> top_logprobs;
};

inline constexpr int64_t kKeepWhatFits = -1;

struct Fields {
  Decoding decoding;
  std::vector<std::string> bad_words;  // Those given as text.
  bool echo = false;
  bool add_special_tokens = true;
  bool return_token_ids = false;
  std::optional<int64_t> truncate_prompt_tokens;  // How many to keep, or kKeepWhatFits.
  bool has_seed = false;
  bool has_max_tokens = false;
  bool use_beam_search = false;
  std::string grammar_field;  // The one that set decoding.grammar.
  ChatFields chat;
};

// How the field's flag is written.
enum class FlagForm {
  Value,   // --top-p 0.9; --logit-bias '{"13": -5}': the field's JSON.
  Object,  // --response-format '{"type": "json_object"}': JSON in which the order of keys counts.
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
  bool only_chat = false;
};

std::span<const Field> request_fields();

// "--max-tokens" for "max_tokens".
std::string flag_name(std::string field);

// Throws an Error that lists the fields if there is none of this name.
const Field& field_named(const std::string& name);

// Throws an Error that names the field if its value is wrong. null sets nothing.
void set_field(const Field& field, const OrderedJson& value, Fields& fields);

// Throws an Error for fields that are each right, but contradict one another.
void check_together(const Fields& fields);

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
