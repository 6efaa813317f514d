#include "protocol/fields.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/parse.h"
#include "protocol/json_values.h"
#include "protocol/structured_output.h"

namespace lockstep {
namespace {

constexpr int64_t kMostTokens = 1 << 30;
constexpr size_t kMostStops = 1024;

void set_stop(const OrderedJson& value, Fields& fields) {
  const OrderedJson list = value.is_string() ? OrderedJson::array({value}) : value;
  if (!list.is_array() ||
      !std::all_of(list.begin(), list.end(), [](const OrderedJson& s) { return s.is_string(); })) {
    expected("a string or a list of strings", value);
  }
  if (list.size() > kMostStops) fail("may hold up to {} strings, found {}", kMostStops, list.size());
  if (std::find(list.begin(), list.end(), "") != list.end())
    fail("has an empty string, which would match everywhere");
  fields.decoding.stop = list.get<std::vector<std::string>>();
}

void set_bad_words(const OrderedJson& value, Fields& fields) {
  constexpr const char* kKind = "a list whose entries are strings or lists of token ids";
  if (!value.is_array()) expected(kKind, value);
  fields.bad_words.clear();
  fields.decoding.bad_phrases.clear();
  for (const OrderedJson& entry : value) {
    if (entry.is_array()) {
      fields.decoding.bad_phrases.push_back(token_list(entry));
    } else if (entry.is_string()) {
      fields.bad_words.push_back(entry.get<std::string>());
    } else {
      expected(kKind, value);
    }
  }
}

void set_logit_bias(const OrderedJson& value, Fields& fields) {
  constexpr const char* kKind = "an object from token ids to numbers, such as {\"13\": -5}";
  if (!value.is_object()) expected(kKind, value);
  std::map<int32_t, float> biases;
  for (const auto& [key, bias] : value.items()) {
    const std::optional<int32_t> token = parse_number<int32_t>(key);
    if (!token) expected(kKind, value);
    if (!biases.emplace(*token, within(number(bias), -1e6F, 1e6F)).second)
      fail("must name each token once, found {} in two spellings", *token);
  }
  fields.decoding.logit_bias.clear();
  for (const auto& [token, bias] : biases) fields.decoding.logit_bias.push_back({token, bias});
}

void set_seed(const OrderedJson& value, Fields& fields) {
  fields.decoding.seed = value.is_number_integer() ? value.get<uint64_t>() : whole(value);
  fields.has_seed = true;
}

void set_top_k(const OrderedJson& value, Fields& fields) {
  // -1 is vLLM's "all".
  fields.decoding.top_k = whole(value) == -1 ? 0 : within<int64_t>(whole(value), 0, INT32_MAX);
}

void set_max_tokens(const OrderedJson& value, Fields& fields) {
  fields.decoding.max_tokens = within<int64_t>(whole(value), 0, kMostTokens);
  fields.has_max_tokens = true;
}

void set_truncation(const OrderedJson& value, Fields& fields) {
  const int64_t kept = whole(value);
  if (kept < 1 && kept != kKeepWhatFits) expected("-1, or a count of at least 1", value);
  fields.truncate_prompt_tokens = kept;
}

int64_t alternative_count(const OrderedJson& value) {
  return within<int64_t>(whole(value), 0, kMaxAlternatives);
}

// A chat says true or false here, and gives the count in top_logprobs.
void set_logprobs(const OrderedJson& value, Fields& fields) {
  fields.decoding.logprobs.reset();
  if (value != false) fields.decoding.logprobs = value == true ? 0 : alternative_count(value);
}

void set_allowed_tokens(const OrderedJson& value, Fields& fields) {
  fields.decoding.allowed_tokens = token_list(value);
  if (value.empty()) expected("a list of at least one token id", value);
}

// A request's own add to those of the flag.
void add_template_kwargs(const OrderedJson& value, Fields& fields) {
  if (!value.is_object()) expected("an object", value);
  for (const char* name :
       {"messages", "tools", "documents", "add_generation_prompt", "continue_final_message"}) {
    if (value.contains(name)) fail("must not hold {}, which is a field of its own", name);
  }
  OrderedJson all = value;
  if (const SharedJson& earlier = fields.chat.template_kwargs) all.insert(earlier->begin(), earlier->end());
  fields.chat.template_kwargs = std::make_shared<const OrderedJson>(std::move(all));
}

using enum FlagForm;
using D = Decoding;

// The next three declare a field by the member that holds it, whose initial value is the default.
Field count_field(const char* name, int64_t D::* member, int64_t lowest, int64_t highest, const char* help) {
  return {name, Value, fmt::format("{} (default {})", help, D().*member),
          [=](const OrderedJson& value, Fields& fields) {
            fields.decoding.*member = within(whole(value), lowest, highest);
          }};
}

Field number_field(const char* name, float D::* member, float lowest, float highest, const char* help) {
  return {name, Value, fmt::format("{} (default {})", help, D().*member),
          [=](const OrderedJson& value, Fields& fields) {
            fields.decoding.*member = within(number(value), lowest, highest);
          }};
}

Field truth_field(const char* name, bool Fields::* member, const char* help) {
  return {name, Fields().*member ? Value : Switch, help,
          [=](const OrderedJson& value, Fields& fields) { fields.*member = truth(value); }};
}

template <class Member>
Field chat_truth_field(const char* name, FlagForm form, Member ChatFields::* member, const char* help) {
  return {name, form, help,
          [=](const OrderedJson& value, Fields& fields) { fields.chat.*member = truth(value); }, true};
}

// protocol/tools.cpp checks what is inside these.
Field chat_json_field(const char* name, SharedJson ChatFields::* member, const char* help) {
  return {name, Object, help,
          [=](const OrderedJson& value, Fields& fields) {
            fields.chat.*member = std::make_shared<const OrderedJson>(value);
          },
          true};
}

}  // namespace

std::span<const Field> request_fields() {
  static const std::vector<Field> kFields = {
      {"max_tokens", Value, "The most tokens to generate (default 16; for a chat, all that fit)",
       set_max_tokens},
      {"max_completion_tokens", Value, "The same, by OpenAI's newer name", set_max_tokens},
      {"truncate_prompt_tokens", Value,
       "Keep this many of a prompt's last tokens; -1 for what fits (default: all)", set_truncation},
      count_field("min_tokens", &D::min_tokens, 0, kMostTokens,
                  "The fewest tokens before an end token or stop string"),
      count_field("n", &D::n, 1, 1024, "How many samples, or best beams, to return"),
      number_field("temperature", &D::temperature, 0, 1e6, "0 is greedy"),
      {"top_k", Value, "Draw from the k likeliest tokens (default 0, for all)", set_top_k},
      number_field("top_p", &D::top_p, 0, 1, "Draw from the likeliest tokens that hold this probability"),
      number_field("min_p", &D::min_p, 0, 1, "Drop tokens less than this share as likely as the best"),
      {"seed", Value, "The job's seed, from which each request derives its own (default 0)", set_seed},
      number_field("repetition_penalty", &D::repetition_penalty, 0.001, 1000,
                   "Above 1 weakens tokens of the prompt and output"),
      number_field("presence_penalty", &D::presence_penalty, -1000, 1000,
                   "Subtracted from tokens already generated"),
      number_field("frequency_penalty", &D::frequency_penalty, -1000, 1000,
                   "Subtracted once for each time a token was generated"),
      {"logit_bias", Value, "Added to tokens' logits, as in '{\"13\": -5}'", set_logit_bias},
      count_field("no_repeat_ngram_size", &D::no_repeat_ngram_size, 0, kMostTokens,
                  "No run of this many tokens appears twice"),
      {"bad_words", Texts, "Never generate this word; may be repeated", set_bad_words},
      {"allowed_token_ids", Ids, "Generate only these ids", set_allowed_tokens},
      {"stop", Texts, "End before this text; may be repeated", set_stop},
      {"stop_token_ids", Ids, "End at any of these ids, as in 13,198",
       [](const OrderedJson& value, Fields& fields) { fields.decoding.stop_token_ids = token_list(value); }},
      {"ignore_eos", Switch, "Go on past the end token",
       [](const OrderedJson& value, Fields& fields) { fields.decoding.ignore_eos = truth(value); }},
      {"include_stop_str_in_output", Switch, "Keep the stop string or token in the text",
       [](const OrderedJson& value, Fields& fields) { fields.decoding.include_stop = truth(value); }},
      {"skip_special_tokens", Value, "Leave special tokens out of the text (default: only for a chat)",
       [](const OrderedJson& value, Fields& fields) { fields.decoding.skip_special_tokens = truth(value); }},
      truth_field("use_beam_search", &Fields::use_beam_search, "Beam search with a width of n"),
      count_field("beam_width", &D::beam_width, 1, kMaxBeamWidth, "Above 1 runs beam search"),
      number_field("length_penalty", &D::length_penalty, -10, 10,
                   "A beam's score is divided by its length to this power"),
      {"logprobs", Value, "Report log-probabilities, with this many alternatives (default: no report)",
       set_logprobs},
      {"prompt_logprobs", Value, "The same for the prompt's tokens",
       [](const OrderedJson& value, Fields& fields) {
         fields.decoding.prompt_logprobs = alternative_count(value);
       }},
      truth_field("echo", &Fields::echo, "Put the prompt before the text"),
      truth_field("return_token_ids", &Fields::return_token_ids, "Report the prompt's token ids too"),
      truth_field("add_special_tokens", &Fields::add_special_tokens,
                  "false leaves out what the tokenizer puts around a text, such as BOS (default true)"),
      {"response_format", Object, "OpenAI's, as in '{\"type\": \"json_object\"}'", set_response_format},
      {"structured_outputs", Object, "vLLM's, as in '{\"choice\": [\"yes\", \"no\"]}'",
       set_structured_outputs},
      {"top_logprobs", Value, "How many alternatives go with logprobs (default 0)",
       [](const OrderedJson& value, Fields& fields) { fields.chat.top_logprobs = alternative_count(value); },
       true},
      chat_json_field("tools", &ChatFields::tools, "The functions that the model may call, as JSON"),
      chat_json_field("tool_choice", &ChatFields::tool_choice,
                      "auto, none, required, or one function as JSON (default: auto, with tools)"),
      chat_truth_field("parallel_tool_calls", Value, &ChatFields::parallel_tool_calls,
                       "false allows one call in an answer (default true)"),
      chat_json_field("documents", &ChatFields::documents, "For a template that quotes documents, as JSON"),
      {"chat_template_kwargs", Object,
       "More variables for the template, as in '{\"enable_thinking\": false}'", add_template_kwargs, true},
      {"reasoning_effort", Value, "For a template that reads it, such as low or high",
       [](const OrderedJson& value, Fields& fields) { fields.chat.reasoning_effort = text_of(value); }, true},
      chat_truth_field("add_generation_prompt", Value, &ChatFields::add_generation_prompt,
                       "false leaves out the header of the assistant's turn (default true)"),
      chat_truth_field("continue_final_message", Switch, &ChatFields::continue_final_message,
                       "Go on with the last message instead of answering it"),
  };
  return kFields;
}

void check_together(const Fields& fields) {
  const Decoding& d = fields.decoding;
  if (d.beam_width > 1 && d.n > d.beam_width)
    fail("n must be at most beam_width, which is {}, found {}", d.beam_width, d.n);
  if (fields.chat.continue_final_message && fields.chat.add_generation_prompt == true)
    fail("continue_final_message and add_generation_prompt cannot both be true");
}

std::string flag_name(std::string field) {
  std::ranges::replace(field, '_', '-');
  return "--" + field;
}

const Field& field_named(const std::string& name) {
  const std::span table = request_fields();
  const auto field = std::ranges::find_if(table, [&](const Field& known) { return name == known.name; });
  if (field == table.end()) {
    std::string known = "custom_id, metadata, prompt, messages, continuations";
    for (const Field& each : table) known += fmt::format(", {}", each.name);
    fail("unknown field \"{}\"; expected one of {}", excerpt(name), known);
  }
  return *field;
}

void set_field(const Field& field, const OrderedJson& value, Fields& fields) {
  if (!value.is_null()) named(field.name, [&] { field.set(value, fields); });
}

void FieldDefaults::add(const Field& field, const std::string& text) {
  OrderedJson value = text;
  if (field.form == Texts) {
    value = json_.contains(field.name) ? OrderedJson::parse(json_[field.name]) : OrderedJson::array();
    value.push_back(text);
  } else {
    // People type ".9", which JSON forbids. What is still no JSON stays a string, for the field to refuse.
    std::string json = text.starts_with('.') ? "0" + text : text;
    if (field.form == Ids && !text.starts_with('[')) json = "[" + text + "]";
    if (OrderedJson::accept(json)) value = parse_ordered_json(json, "the value");
  }
  field.set(value, fields_);
  json_[field.name] = field.form == Object ? json_text(value) : json_text(Json(value));
}

}  // namespace lockstep
