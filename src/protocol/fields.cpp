#include "protocol/fields.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/parse.h"

namespace lockstep {
namespace {

constexpr int64_t kMostTokens = 1 << 30;
constexpr size_t kMostStops = 1024;

[[noreturn]] void expected(const char* kind, const OrderedJson& value) {
  fail("must be {}, found {}", kind, describe(value));
}

// Data frames write whole numbers as 16.0.
int64_t whole(const OrderedJson& value) {
  if (!value.is_number() || std::abs(value.get<double>()) > 0x1p53 ||
      value.get<double>() != std::trunc(value.get<double>())) {
    expected("a whole number", value);
  }
  return value.get<int64_t>();
}

float number(const OrderedJson& value) {
  if (!value.is_number()) expected("a number", value);
  // An infinity, which only the C++ library can pass, is left to the field's range.
  if (std::isfinite(value.get<double>()) && std::abs(value.get<double>()) > 1e30) expected("a number", value);
  return value.get<float>();
}

bool truth(const OrderedJson& value) {
  if (!value.is_boolean()) expected("true or false", value);
  return value.get<bool>();
}

template <class Number>
Number within(Number value, Number lowest, Number highest) {
  if (!(value >= lowest && value <= highest)) fail("must be from {} to {}, found {}", lowest, highest, value);
  return value;
}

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

using enum FlagForm;
using D = Decoding;

// The next four declare a field by the member that holds it, whose initial value is the default.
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

Field alternatives_field(const char* name, std::optional<int64_t> D::* member, const char* help) {
  return {name, Value, help, [=](const OrderedJson& value, Fields& fields) {
            fields.decoding.*member = within<int64_t>(whole(value), 0, kMaxAlternatives);
          }};
}

Field truth_field(const char* name, bool Fields::* member, const char* help) {
  return {name, Fields().*member ? Value : Switch, help,
          [=](const OrderedJson& value, Fields& fields) { fields.*member = truth(value); }};
}

}  // namespace

std::span<const Field> request_fields() {
  static const std::vector<Field> kFields = {
      count_field("max_tokens", &D::max_tokens, 0, kMostTokens, "The most tokens to generate"),
      count_field("min_tokens", &D::min_tokens, 0, kMostTokens,
                  "The fewest tokens before an end token or stop string"),
      count_field("n", &D::n, 1, 1024, "How many samples, or best beams, to return"),
      number_field("temperature", &D::temperature, 0, 1e6, "0 is greedy"),
      {"top_k", Value, "Draw from the k likeliest tokens; 0 for all", set_top_k},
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
      {"stop", Texts, "End before this text; may be repeated", set_stop},
      {"stop_token_ids", Ids, "End at any of these ids, as in 13,198",
       [](const OrderedJson& value, Fields& fields) { fields.decoding.stop_token_ids = token_list(value); }},
      {"ignore_eos", Switch, "Go on past the end token",
       [](const OrderedJson& value, Fields& fields) { fields.decoding.ignore_eos = truth(value); }},
      count_field("beam_width", &D::beam_width, 1, kMaxBeamWidth, "Above 1 runs beam search"),
      number_field("length_penalty", &D::length_penalty, -10, 10,
                   "A beam's score is divided by its length to this power"),
      alternatives_field("logprobs", &D::logprobs, "Report log-probabilities, with this many alternatives"),
      alternatives_field("prompt_logprobs", &D::prompt_logprobs, "The same for the prompt's tokens"),
      truth_field("echo", &Fields::echo, "Put the prompt before the text"),
      truth_field("add_special_tokens", &Fields::add_special_tokens,
                  "false leaves out what the tokenizer puts around a text, such as BOS"),
  };
  return kFields;
}

void check_together(const Fields& fields) {
  const Decoding& d = fields.decoding;
  if (d.beam_width > 1 && d.n > d.beam_width)
    fail("n must be at most beam_width, which is {}, found {}", d.beam_width, d.n);
}

std::string flag_name(std::string field) {
  std::ranges::replace(field, '_', '-');
  return "--" + field;
}

Tokens token_list(const OrderedJson& value) {
  if (!value.is_array()) expected("a list of token ids", value);
  Tokens tokens;
  tokens.reserve(value.size());
  for (const OrderedJson& entry : value) {
    if (!entry.is_number() || std::abs(entry.get<double>()) > INT32_MAX ||
        entry.get<double>() != std::trunc(entry.get<double>())) {
      fail("must hold token ids, found {} among them", describe(entry));
    }
    tokens.push_back(entry.get<int32_t>());
  }
  return tokens;
}

void set_field(const std::string& name, const OrderedJson& value, Fields& fields) {
  const std::span table = request_fields();
  const auto field = std::ranges::find_if(table, [&](const Field& known) { return name == known.name; });
  if (field == table.end()) {
    std::string known = "custom_id, prompt";
    for (const Field& each : table) known += fmt::format(", {}", each.name);
    fail("unknown field \"{}\"; expected one of {}", excerpt(name), known);
  }
  try {
    if (!value.is_null()) field->set(value, fields);
  } catch (const Error& error) {
    fail("{} {}", name, error.what());
  }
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
  json_[field.name] = json_text(Json(value));
}

}  // namespace lockstep
