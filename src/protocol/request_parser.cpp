#include "protocol/request_parser.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "protocol/json_values.h"
#include "protocol/request_fields.h"
#include "protocol/request_outline.h"
#include "protocol/scoring.h"
#include "protocol/truncation.h"

namespace lockstep {
namespace {

constexpr const char* kChatUrl = "/v1/chat/completions";
constexpr size_t kMostPrompts = 1024;
constexpr int64_t kLargestResult = 512 << 20;

OrderedJson parse_line(const Line& line, bool plain_text) {
  if (line.too_long) fail("the line is longer than the limit of {} MiB", kLongestRequestLine >> 20);
  if (plain_text) {
    if (line.text.find('\0') != std::string::npos) fail("the line holds a zero byte; expected UTF-8 text");
    return {{"prompt", line.text}};
  }
  OrderedJson object = parse_ordered_json(line.text, "expected one JSON object a line");
  if (!object.is_object()) fail("expected one JSON object a line, found {}", describe(object));
  return object;
}

// It is kept as it is written, since a JSON library would round long numbers. The line must be valid JSON.
std::string metadata_of(const Line& line) {
  std::string metadata(outline_request(line.text).metadata);
  std::ranges::replace_if(metadata, [](char c) { return c == '\r' || c == '\n'; }, ' ');
  return metadata;
}

// Checks and removes what only labels a result.
void take_labels(const Line& line, OrderedJson& object, Label& label) {
  const OrderedJson& outer = member_of(object, "metadata");
  const OrderedJson& inner = member_of(member_of(object, "body"), "metadata");
  for (const OrderedJson* metadata : {&outer, &inner}) {
    if (!metadata->is_null() && !metadata->is_object())
      fail("metadata must be an object, found {}", describe(*metadata));
  }
  if (outer.is_object() && inner.is_object())
    fail("metadata stands both beside body and in it; expected one");
  if (outer.is_object() || inner.is_object()) label.metadata = metadata_of(line);
  const OrderedJson& id = member_of(object, "custom_id");
  if (!id.is_string() && !id.is_number() && !id.is_null())
    fail("custom_id must be a string or a number, found {}", describe(id));
  object.erase("custom_id");
  object.erase("metadata");
}

Tokens prompt_ids(const OrderedJson& prompt) {
  return named("prompt, if it is not a text,", [&] { return token_list(prompt); });
}

bool holds_several_prompts(const OrderedJson& prompt) {
  return prompt.is_array() && !prompt.empty() && (prompt.front().is_string() || prompt.front().is_array());
}

const OrderedJson& open_envelope(const OrderedJson& envelope) {
  for (const auto& [name, value] : envelope.items()) {
    if (name == "method" && value != "POST") fail("method must be \"POST\", found {}", describe(value));
    if (name == "url" && value != "/v1/completions" && value != kChatUrl)
      fail(R"(url must be "{}" or "/v1/completions", found {})", kChatUrl, describe(value));
    if (name == "body" && !value.is_object()) fail("body must be an object, found {}", describe(value));
    if (name != "method" && name != "url" && name != "body") {
      fail("unknown field \"{}\" beside body; expected custom_id, method, url and metadata", excerpt(name));
    }
  }
  if (!envelope.contains("body")) fail("the field body, which method and url call for, is missing");
  const OrderedJson& body = envelope.at("body");
  if (const OrderedJson& url = member_of(envelope, "url"); !url.is_null()) {
    const char* needed = url == kChatUrl ? "messages" : "prompt";
    if (member_of(body, needed).is_null())
      fail("the field {} is missing, which the url {} calls for", needed, describe(url));
  }
  return body;
}

double result_bytes(const Label& label, int64_t choices, int64_t max_tokens) {
  constexpr double kTokenBytes = 16;
  constexpr double kLogprobBytes = 64;
  const auto logprob_bytes = [](std::optional<int64_t> more) {
    return more ? kLogprobBytes * (*more + 1) : 0;
  };
  double bytes = 0;
  for (const PromptLabel& prompt : label.prompts) {
    const double echoed_text = prompt.text ? prompt.text->size() : kTokenBytes * prompt.tokens.size();
    const double scored_tokens = max_tokens + std::ssize(prompt.tokens);
    bytes +=
        choices * (echoed_text + kTokenBytes * max_tokens + scored_tokens * logprob_bytes(label.logprobs));
    bytes += prompt.length * logprob_bytes(label.prompt_logprobs);
  }
  for (const Completion& continuation : label.continuations)
    bytes += std::ssize(continuation.tokens) * (kTokenBytes + logprob_bytes(label.logprobs));
  return bytes;
}

// A result is made whole in memory, so one that could not be is refused before any work is done for it.
void check_result_size(const Label& label, const Decoding& d) {
  if (const double bytes = result_bytes(label, d.n, d.max_tokens); bytes > kLargestResult) {
    fail(
        "the result could take {:.0f} MiB; the limit is {} MiB. Lower n, max_tokens or logprobs, or leave "
        "out echo",
        bytes / (1 << 20), kLargestResult >> 20);
  }
}

// Calls `fill`, and turns its Error into a refusal.
template <class Fill>
ParsedLine parsed_or_refused(const Label& label, const Fill& fill) {
  ParsedLine parsed{label};
  try {
    fill(parsed);
  } catch (const Error& error) {
    std::string metadata = std::move(parsed.label.metadata);
    parsed = {label};
    parsed.label.metadata = std::move(metadata);
    parsed.label.error = error.what();
  }
  return parsed;
}

}  // namespace

RequestParser::RequestParser(Fields defaults, bool plain_text, const Model& model)
    : defaults_(std::move(defaults)), plain_text_(plain_text), model_(model) {}

void RequestParser::check_defaults() const {
  if (defaults_.decoding.grammar.constrains() && model_.grammars != nullptr)
    model_.grammars->get(defaults_.decoding.grammar);
  read_tool_choice({.tools = defaults_.chat.tools});
}

const Tokenizer& RequestParser::Model::tokenizer_for(const char* field) const {
  if (tokenizer == nullptr)
    fail("{} is text, but this model has no tokenizer. Give --tokenizer, or use token ids", field);
  return *tokenizer;
}

// A word has other tokens after a space than at the start of a line, so both spellings are banned.
void RequestParser::add_bad_word(const std::string& word, Decoding& decoding) const {
  const Tokenizer& tokenizer = model_.tokenizer_for("an entry of bad_words");
  const size_t start = word.find_first_not_of(' ');
  const std::string bare = start == std::string::npos ? word : word.substr(start);
  decoding.bad_phrases.push_back(tokenizer.encode(bare, false));
  if (start == std::string::npos) return;
  if (!tokenizer.adds_leading_space()) {
    decoding.bad_phrases.push_back(tokenizer.encode(" " + bare, false));
    return;
  }
  // This tokenizer adds a leading space, so that gave the spelling after a space. Encoding the word after a
  // newline gives the other.
  const Tokens lead = tokenizer.encode("\n", false);
  const Tokens after = tokenizer.encode("\n" + bare, false);
  if (after.size() > lead.size() && std::equal(lead.begin(), lead.end(), after.begin())) {
    decoding.bad_phrases.emplace_back(after.begin() + lead.size(), after.end());
  }
}

Tokens RequestParser::encode_prompt(const std::string& text, bool add_special, Label& label) const {
  const Tokenizer& tokenizer = model_.tokenizer_for("prompt");
  Tokens tokens = tokenizer.encode(text, add_special);
  if (!add_special || tokens.size() < 2 || tokens[0] != tokens[1]) return tokens;
  if (const Tokens added = tokenizer.encode("", true); !added.empty() && added[0] == tokens[0]) {
    label.add_warning(
        "the prompt begins with the start token and the tokenizer added another; add_special_tokens false "
        "gives one");
  }
  return tokens;
}

void RequestParser::add_prompt(const OrderedJson& prompt, const Fields& fields, ParsedLine& parsed) const {
  Label& label = parsed.label;
  Request request{.decoding = fields.decoding};
  if (prompt.is_string()) {
    request.prompt = encode_prompt(prompt.get_ref<const std::string&>(), fields.add_special_tokens, label);
  } else {
    request.prompt = prompt_ids(prompt);
  }
  const bool truncated =
      truncate_prompt(request.prompt, fields, longest_prompt(fields.decoding, model_.limits), label);
  PromptLabel& shown = label.prompts.emplace_back();
  if (fields.echo && !truncated && (prompt.is_string() || prompt.empty()))
    shown.text = prompt.is_string() ? prompt : "";
  if (request.prompt.empty() && model_.start_token) request.prompt = {*model_.start_token};
  shown.length = std::ssize(request.prompt);
  if (fields.echo || fields.return_token_ids) shown.tokens = request.prompt;

  if (!fields.has_seed && !parsed.requests.empty())
    request.decoding.seed = derive_seed(fields.decoding.seed, std::ssize(parsed.requests));
  add_request(std::move(request), parsed);
}

void RequestParser::add_prompts(const OrderedJson& prompt, const Fields& fields, ParsedLine& parsed) const {
  if (!holds_several_prompts(prompt)) return add_prompt(prompt, fields, parsed);
  if (prompt.size() > kMostPrompts)
    fail("prompt may hold up to {} prompts, found {}", kMostPrompts, prompt.size());
  for (const OrderedJson& each : prompt) add_prompt(each, fields, parsed);
}

void RequestParser::add_chat(const OrderedJson& messages, Fields& fields, ParsedLine& parsed) const {
  Label& label = parsed.label;
  ChatPrompt prompt = model_.chat->prompt(messages, fields);
  Tokens tokens = model_.tokenizer->encode_pieces(prompt.pieces, fields.add_special_tokens);
  if (fields.truncate_prompt_tokens == kKeepWhatFits && !fields.has_max_tokens &&
      std::ssize(tokens) >= model_.limits.max_length) {
    fail(
        "prompt has {} tokens, and truncating it needs max_tokens, to know how many of {} to leave for the "
        "answer",
        tokens.size(), model_.limits.max_length);
  }
  truncate_prompt(tokens, fields,
                  fields.has_max_tokens ? longest_prompt(fields.decoding, model_.limits) : INT64_MAX, label);
  label.reply = std::move(prompt.reply);
  label.open_ended = !fields.has_max_tokens;
  label.prompts.push_back({std::ssize(tokens), fields.return_token_ids ? tokens : Tokens()});
  label.add_warning(prompt.warning);
  label.add_warning(prompt.reply_warning);
  if (Decoding& d = fields.decoding; !fields.has_max_tokens) {
    const double fixed = result_bytes(label, d.n, 0);
    const auto fits_result =
        static_cast<int64_t>((kLargestResult - fixed) / (result_bytes(label, d.n, 1) - fixed));
    const int64_t room = std::min(model_.limits.max_length - label.prompts[0].length, fits_result);
    d.max_tokens = std::min(d.max_tokens, std::max<int64_t>(room, 1));
  }
  add_request({std::move(tokens), fields.decoding}, parsed);
}

void RequestParser::add_scoring(const OrderedJson& body, Fields& fields, ParsedLine& parsed) const {
  const OrderedJson& prompt = member_of(body, "prompt");
  ScoringContext context;
  if (prompt.is_null()) {
    ChatPrompt chat = model_.chat->prompt(body.at("messages"), fields);
    context.pieces = std::move(chat.pieces);
    context.control_tokens = chat.control_tokens;
    parsed.label.add_warning(chat.warning);
  } else if (holds_several_prompts(prompt)) {
    fail("continuations follow one prompt, found a list of {}", prompt.size());
  } else if (!prompt.is_string()) {
    context.ids = prompt_ids(prompt);
  } else if (!text_of(prompt).empty()) {
    context.pieces = {prompt.get<std::string>()};
  }
  add_continuations(body, std::move(context), fields, model_, parsed);
}

void RequestParser::add_request(Request request, ParsedLine& parsed) const {
  check_request(request, model_.limits);
  if (Decoding& d = request.decoding; d.grammar.constrains()) {
    // Compiling it on this thread leaves the engine only a lookup.
    if (model_.grammars != nullptr) parsed.label.add_warning(warning_of(*model_.grammars->get(d.grammar)));
    // Either would make the text invalid.
    if (!d.stop.empty()) parsed.label.add_warning("stop has no effect on structured output");
    d.stop.clear();
    d.include_stop = false;
  }
  parsed.requests.push_back(std::move(request));
}

void RequestParser::parse_body(const OrderedJson& body, ParsedLine& parsed) const {
  // A program that writes requests can keep a place for one that it could not make.
  if (const OrderedJson& error = member_of(body, "error");
      error.is_string() && body.size() == 1 && !text_of(error).empty())
    throw Error(printable(error.get<std::string>()));
  const OrderedJson& messages = member_of(body, "messages");
  const bool is_chat = !messages.is_null();
  if (is_chat && !member_of(body, "prompt").is_null()) fail("give either prompt or messages, not both");
  Fields fields = read_fields(body, is_chat ? model_.chat->defaults() : defaults_, is_chat);
  Decoding& decoding = fields.decoding;
  if (!is_chat && member_of(body, "prompt").is_null())
    fail("the field prompt is missing; a chat has messages in its place");

  Label& label = parsed.label;
  if (const OrderedJson model = body.value("model", OrderedJson()); model.is_string()) label.model = model;
  label.shows_prompt_ids = fields.return_token_ids;
  label.logprobs = decoding.logprobs;
  if (!member_of(body, "continuations").is_null()) {
    add_scoring(body, fields, parsed);
    return check_result_size(label, {.max_tokens = 0});
  }
  label.echo = fields.echo;
  label.skips_special = decoding.skip_special_tokens == true;
  label.prompt_logprobs = decoding.prompt_logprobs;
  label.warning = settings_without_effect(fields);
  if (!fields.has_seed) decoding.seed = derive_seed(defaults_.decoding.seed, label.position);
  for (const std::string& word : fields.bad_words) add_bad_word(word, decoding);
  if (fields.echo && decoding.logprobs) {
    decoding.prompt_logprobs = std::max(*decoding.logprobs, decoding.prompt_logprobs.value_or(0));
  }

  if (is_chat) {
    add_chat(messages, fields, parsed);
  } else {
    add_prompts(body.at("prompt"), fields, parsed);
  }
  check_result_size(label, decoding);
}

ParsedLine RequestParser::parse(const InputLine& input) const {
  const Label label{.position = input.position,
                    .place = input.place,
                    .line = input.line.number,
                    .custom_id = input.custom_id,
                    .enveloped = input.enveloped};
  return parsed_or_refused(label, [&](ParsedLine& parsed) {
    OrderedJson object = parse_line(input.line, plain_text_);
    take_labels(input.line, object, parsed.label);
    parse_body(input.enveloped ? open_envelope(object) : object, parsed);
  });
}

ParsedLine RequestParser::parse(const OrderedJson& body, int64_t position) const {
  return parsed_or_refused({.position = position}, [&](ParsedLine& parsed) { parse_body(body, parsed); });
}

}  // namespace lockstep
