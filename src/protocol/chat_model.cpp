#include "protocol/chat_model.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/lines.h"
#include "core/log.h"
#include "protocol/json_values.h"
#include "protocol/messages.h"

namespace lockstep {
namespace {

constexpr int64_t kLargestConfig = 1 << 20;

// From generation_config.json's names to those of fields.
constexpr std::pair<const char*, const char*> kModelDefaults[] = {
    {"temperature", "temperature"},
    {"top_k", "top_k"},
    {"top_p", "top_p"},
    {"min_p", "min_p"},
    {"repetition_penalty", "repetition_penalty"},
    {"max_new_tokens", "max_tokens"}};

bool mentions(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

OrderedJson template_variables(const ChatFields& chat, bool has_tools) {
  OrderedJson variables = chat.template_kwargs ? *chat.template_kwargs : OrderedJson::object();
  variables["tools"] = has_tools ? *chat.tools : OrderedJson();
  variables["documents"] = chat.documents ? *chat.documents : OrderedJson();
  variables["add_generation_prompt"] = chat.add_generation_prompt.value_or(!chat.continue_final_message);
  if (!chat.reasoning_effort.empty()) variables["reasoning_effort"] = chat.reasoning_effort;
  if (chat.reasoning_effort == "none" && !variables.contains("enable_thinking"))
    variables["enable_thinking"] = false;
  return variables;
}

bool leaves_thinking_open(const OrderedJson& message) {
  const std::string content = json_text(member_of(message, "content"));
  return mentions(content, kThinkOpen) && !mentions(content, kThinkClose);
}

std::string warning_for(const ToolChoice& tools, const ReplyForm& reply, const std::string& source) {
  if (reply.constrained)
    return reply.continues ? "the grammar applies to what the model adds, not to the whole message" : "";
  // Mistral's, Qwen3-Coder's and DeepSeek's.
  const bool has_other_form =
      mentions(source, "[TOOL_CALLS]") || mentions(source, "<function=") || mentions(source, "tool▁call");
  if (tools.use == ToolUse::Auto && has_other_form)
    return "this model's form of tool calls is not recognised; use tool_choice required, or read them from "
           "content with skip_special_tokens false";
  return tools.has_strict() ? "a tool's strict has no effect unless tool_choice names it or is required" : "";
}

}  // namespace

ChatModel::ChatModel(const Files& files, const ChatOptions& options, const FieldDefaults& flags)
    : tokenizer_(files.tokenizer), defaults_(flags.fields()) {
  // These flags are for completions. A template writes any start token itself.
  defaults_.add_special_tokens = defaults_.echo = false;
  defaults_.decoding.skip_special_tokens = defaults_.decoding.skip_special_tokens.value_or(true);
  if (!defaults_.has_max_tokens) defaults_.decoding.max_tokens = INT32_MAX;
  try {
    if (tokenizer_ == nullptr) fail("chat needs a tokenizer, and this model has none. Give --tokenizer");
    templates_ = options.template_source.empty() ? read_chat_templates(files.tokenizer_folder)
                                                 : ChatTemplates{{"default", options.template_source}};
    if (!templates_.contains("default")) {
      fail(
          "this model has no chat template, in chat_template.jinja or tokenizer_config.json. Name one with "
          "--chat-template, or give each request a prompt in place of messages");
    }
    if (options.use_generation_config && !files.model_folder.empty())
      take_model_defaults(files.model_folder / "generation_config.json", flags);
    renderer_.emplace(templates_, *tokenizer_, options.time);
  } catch (const Error& error) {
    problem_ = error.what();
  }
  const std::string sources = json_text(Json(templates_));
  identity_ = {
      {kTemplateItem, fmt::format("one with hash {:016x}", XXH3_64bits(sources.data(), sources.size()))},
      {kDefaultsItem, model_defaults_.empty() ? "nothing" : model_defaults_}};
}

void ChatModel::take_model_defaults(const std::filesystem::path& file, const FieldDefaults& flags) {
  if (!std::filesystem::exists(file)) return;
  const std::string content = read_text_file(file, kLargestConfig);
  if (trim(content, " \t\r\n").empty()) return;
  OrderedJson config = parse_ordered_json(content, file.string());
  if (member_of(config, "do_sample") == false) config["temperature"] = 0;
  for (const auto& [key, name] : kModelDefaults) {
    const OrderedJson& value = member_of(config, key);
    const bool is_length = name == std::string_view("max_tokens");
    if (value.is_null() || (is_length ? defaults_.has_max_tokens : flags.as_json().contains(name))) continue;
    named(file.string() + ":", [&, &field = field_named(name)] { set_field(field, value, defaults_); });
    // The model's limit gives way to the room that a prompt leaves, since the user did not ask for it.
    if (is_length) defaults_.has_max_tokens = false;
    model_defaults_ += fmt::format("{}{} {}", model_defaults_.empty() ? "" : ", ", name, json_text(value));
  }
}

void ChatModel::start() {
  const bool is_first = !has_logged_.exchange(true);
  if (!renderer_) throw Error(problem_);
  renderer_->start();
  if (is_first && !model_defaults_.empty())
    log::info("chats take these defaults from the model's generation_config.json: {}", model_defaults_);
}

Reasoning ChatModel::reasoning_after(std::string_view prompt, const std::string& source,
                                     const OrderedJson& question, bool constrained) const {
  const std::string_view ending = trim(prompt, " \n");
  if (ending.ends_with(kThinkOpen)) return Reasoning::Opened;
  if (question["continues"] == true)
    return leaves_thinking_open(question["messages"].back()) ? Reasoning::Opened : Reasoning::None;
  if (ending.ends_with(kThinkClose)) return Reasoning::None;
  if (mentions(source, kChannel) && ending.ends_with(std::string(kMessageStart) + "assistant"))
    return Reasoning::Channels;
  if (!constrained) return Reasoning::MayOpen;
  // A model that was not trained to think must not get this way around its grammar.
  const NamedTokens& tokens = tokenizer_->named_tokens();
  const bool thinks = mentions(source, kThinkClose) || mentions(source, kThinkOpen) ||
                      tokens.special.contains(kThinkOpen) ||
                      std::ranges::count(tokens.other_added, kThinkOpen) > 0;
  const bool turned_off = member_of(question["variables"], "enable_thinking") == false;
  return thinks && !turned_off ? Reasoning::MayOpen : Reasoning::None;
}

ChatPrompt ChatModel::prompt(const OrderedJson& messages, Fields& fields) {
  start();
  const ChatFields& chat = fields.chat;
  const ToolChoice tools = read_tool_choice(chat);
  const bool has_tools = chat.tools && !chat.tools->empty();
  const char* name = has_tools && templates_.contains("tool_use") ? "tool_use" : "default";
  const std::string& source = templates_.at(name);

  OrderedJson question = {{"template", name},
                          {"continues", chat.continue_final_message},
                          {"variables", nullptr},
                          {"messages", nullptr}};
  question["messages"] = messages_for_template(messages);
  question["variables"] = template_variables(chat, has_tools);
  ChatRenderer& renderer = renderer_.value();
  ChatPrompt result{renderer.render(question), renderer.control_tokens()};
  if (std::ranges::all_of(result.pieces, &std::string::empty))
    fail("the chat template makes no text of these messages");

  GrammarSpec& grammar = fields.decoding.grammar;
  if (tools.forced()) grammar = {.compact_json = grammar.compact_json};
  if (tools.forced() || (tools.use == ToolUse::Auto && grammar.constrains())) {
    grammar.tools = tools.schemas();
    grammar.call_form = mentions(source, kCallOpen) ? CallForm::Tagged : CallForm::Json;
    grammar.several_calls = chat.parallel_tool_calls && tools.use != ToolUse::Named;
  }
  result.reply = {.reasoning = reasoning_after(result.pieces.back(), source, question, grammar.constrains()),
                  .tool_use = tools.use,
                  .tool_names = tools.names(),
                  .several_calls = chat.parallel_tool_calls,
                  .constrained = grammar.constrains(),
                  .continues = chat.continue_final_message};
  if (grammar.constrains()) grammar.reasoning = result.reply.reasoning;
  if (has_tools && !mentions(source, "tools")) {
    result.warning = "this chat template does not read tools, so the model is not told of them";
  } else {
    result.reply_warning = warning_for(tools, result.reply, source);
  }
  return result;
}

}  // namespace lockstep
