#include "job/request_fields.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/parse.h"

namespace lockstep {
namespace {

[[noreturn]] void expected(const char* kind, const Json& value) {
  fail("must be {}, found {}", kind, describe(value));
}

// Data frames write whole numbers as 16.0.
int64_t whole(const Json& value) {
  if (!value.is_number() || std::abs(value.get<double>()) > 0x1p53 ||
      value.get<double>() != std::trunc(value.get<double>())) {
    expected("a whole number", value);
  }
  return value.get<int64_t>();
}

float number(const Json& value) {
  if (!value.is_number() || std::abs(value.get<double>()) > 1e30) expected("a number", value);
  return value.get<float>();
}

bool truth(const Json& value) {
  if (!value.is_boolean()) expected("true or false", value);
  return value.get<bool>();
}

void set_stop(const Json& value, Fields& fields) {
  const Json list = value.is_string() ? Json::array({value}) : value;
  if (!list.is_array() ||
      !std::all_of(list.begin(), list.end(), [](const Json& s) { return s.is_string(); })) {
    expected("a string or a list of strings", value);
  }
  fields.decoding.stop = list.get<std::vector<std::string>>();
}

void set_bad_words(const Json& value, Fields& fields) {
  constexpr const char* kKind = "a list whose entries are strings or lists of token ids";
  if (!value.is_array()) expected(kKind, value);
  fields.bad_words.clear();
  fields.decoding.bad_phrases.clear();
  for (const Json& entry : value) {
    if (entry.is_array()) {
      fields.decoding.bad_phrases.push_back(token_list(entry));
    } else if (entry.is_string()) {
      fields.bad_words.push_back(entry.get<std::string>());
    } else {
      expected(kKind, value);
    }
  }
}

void set_logit_bias(const Json& value, Fields& fields) {
  constexpr const char* kKind = "an object from token ids to numbers, such as {\"13\": -5}";
  if (!value.is_object()) expected(kKind, value);
  fields.decoding.logit_bias.clear();
  for (const auto& [key, bias] : value.items()) {
    const std::optional<int32_t> token = parse_number<int32_t>(key);
    if (!token) expected(kKind, value);
    fields.decoding.logit_bias[*token] = number(bias);
  }
}

void set_seed(const Json& value, Fields& fields) {
  fields.decoding.seed = value.is_number_integer() ? value.get<uint64_t>() : whole(value);
  fields.has_seed = true;
}

void set_top_k(const Json& value, Fields& fields) {
  fields.decoding.top_k = whole(value) == -1 ? 0 : whole(value);  // vLLM's "all".
}

template <auto Member, auto Read>
void set(const Json& value, Fields& fields) {
  fields.decoding.*Member = Read(value);
}

using enum FlagForm;
using D = Decoding;
constexpr Field kFields[] = {
    {"max_tokens", Value, "The most tokens to generate (default 16)", set<&D::max_tokens, whole>},
    {"min_tokens", Value, "The fewest tokens before an end token or stop string", set<&D::min_tokens, whole>},
    {"n", Value, "How many samples, or best beams, to return (default 1)", set<&D::n, whole>},
    {"temperature", Value, "0 is greedy (default 1)", set<&D::temperature, number>},
    {"top_k", Value, "Draw from the k likeliest tokens; 0 for all", set_top_k},
    {"top_p", Value, "Draw from the likeliest tokens that hold this probability", set<&D::top_p, number>},
    {"min_p", Value, "Drop tokens less than this share as likely as the best", set<&D::min_p, number>},
    {"seed", Value, "The job's seed, from which each request derives its own (default 0)", set_seed},
    {"repetition_penalty", Value, "Above 1 weakens tokens of the prompt and output",
     set<&D::repetition_penalty, number>},
    {"presence_penalty", Value, "Subtracted from tokens already generated",
     set<&D::presence_penalty, number>},
    {"frequency_penalty", Value, "Subtracted once for each time a token was generated",
     set<&D::frequency_penalty, number>},
    {"logit_bias", Value, "Added to tokens' logits, as in '{\"13\": -5}'", set_logit_bias},
    {"no_repeat_ngram_size", Value, "No run of this many tokens appears twice",
     set<&D::no_repeat_ngram_size, whole>},
    {"bad_words", Texts, "Never generate this word; may be repeated", set_bad_words},
    {"stop", Texts, "End before this text; may be repeated", set_stop},
    {"stop_token_ids", Ids, "End at any of these ids, as in 13,198", set<&D::stop_token_ids, token_list>},
    {"ignore_eos", Switch, "Go on past the end token", set<&D::ignore_eos, truth>},
    {"beam_width", Value, "Above 1 runs beam search", set<&D::beam_width, whole>},
    {"length_penalty", Value, "A beam's score is divided by its length to this power",
     set<&D::length_penalty, number>},
    {"logprobs", Value, "Report log-probabilities, with this many alternatives", set<&D::logprobs, whole>},
    {"prompt_logprobs", Value, "The same for the prompt's tokens", set<&D::prompt_logprobs, whole>},
    {"echo", Switch, "Put the prompt before the text", [](const Json& v, Fields& f) { f.echo = truth(v); }},
    {"add_special_tokens", Value, "false leaves out what the tokenizer puts around a text, such as BOS",
     [](const Json& v, Fields& f) { f.add_special_tokens = truth(v); }},
};

}  // namespace

std::span<const Field> request_fields() { return kFields; }

std::string flag_name(std::string field) {
  std::ranges::replace(field, '_', '-');
  return "--" + field;
}

Tokens token_list(const Json& value) {
  if (!value.is_array()) expected("a list of token ids", value);
  Tokens tokens;
  tokens.reserve(value.size());
  for (const Json& entry : value) {
    if (!entry.is_number() || std::abs(entry.get<double>()) > INT32_MAX ||
        entry.get<double>() != std::trunc(entry.get<double>())) {
      fail("must hold token ids, found {} among them", describe(entry));
    }
    tokens.push_back(entry.get<int32_t>());
  }
  return tokens;
}

void set_field(const std::string& name, const Json& value, Fields& fields) {
  const Field* field = std::ranges::find_if(kFields, [&](const Field& known) { return name == known.name; });
  if (field == std::end(kFields)) {
    std::string known = "custom_id, prompt";
    for (const Field& each : kFields) known += fmt::format(", {}", each.name);
    fail("unknown field \"{}\"; expected one of {}", excerpt(name), known);
  }
  try {
    if (!value.is_null()) field->set(value, fields);
  } catch (const Error& error) {
    fail("{} {}", name, error.what());
  }
}

void FieldDefaults::add(const Field& field, const std::string& text) {
  Json value = text;
  if (field.form == Texts) {
    value = json_.contains(field.name) ? Json::parse(json_[field.name]) : Json::array();
    value.push_back(text);
  } else {
    // People type ".9", which JSON forbids. What is still no JSON stays a string, for the field to refuse.
    std::string json = text.starts_with('.') ? "0" + text : text;
    if (field.form == Ids && !text.starts_with('[')) json = "[" + text + "]";
    if (Json::accept(json)) value = parse_json(json, "the value");
  }
  field.set(value, fields_);
  json_[field.name] = value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace lockstep
