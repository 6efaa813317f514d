#include "protocol/reply.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/lines.h"
#include "protocol/json_scan.h"

namespace lockstep {
namespace {

// These bracket a special token in the text that is read here. UTF-8 has neither byte, so ordinary tokens
// that spell the same characters are never taken for it.
constexpr char kSpecialBegin = '\xff';
constexpr char kSpecialEnd = '\xfe';
constexpr std::string_view kSpace = " \t\r\n";

bool take(std::string_view prefix, std::string_view& text) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// Takes off, and returns, the text before `end`. Takes `end` too, and all if there is none.
std::string_view take_until(std::string_view end, std::string_view& text) {
  const std::string_view before = text.substr(0, text.find(end));
  text.remove_prefix(before.size());
  take(end, text);
  return before;
}

// Takes {"name": ..., "arguments": ...} off the text, if it begins with that.
std::optional<ToolCall> take_call(std::string_view& text) {
  if (!text.starts_with('{')) return std::nullopt;
  std::string_view name;
  std::string_view arguments = "{}";
  const std::string_view object = leading_object(text, [&](std::string_view key, std::string_view value) {
    if (key == R"("name")") name = value;
    if (key == R"("arguments")" || key == R"("parameters")") arguments = value;
  });
  if (!name.starts_with('"') || !Json::accept(object)) return std::nullopt;
  ToolCall call{Json::parse(leading_string(name))};
  if (arguments.starts_with('"')) {
    call.arguments = Json::parse(leading_string(arguments));
  } else if (arguments.starts_with('{')) {
    call.arguments = leading_object(arguments);
  } else {
    return std::nullopt;
  }
  text = past_space(text.substr(object.size()));
  return call;
}

class ReplyReader {
 public:
  ReplyReader(const ReplyForm& form, const Tokenizer& tokenizer, bool skips_special)
      : form_(form), tokenizer_(tokenizer), skips_special_(skips_special) {}

  Reply read(const Completion& completion) {
    const std::string whole = with_special_tokens(completion);
    std::string_view text = whole;
    // Such a tokenizer's decoder drops the space with which a text's first word is spelled.
    if (tokenizer_.adds_leading_space() && !form_.continues && !form_.constrained) take(" ", text);
    std::optional<std::string> answer =
        form_.reasoning == Reasoning::Channels ? read_channels(text) : read_thinking(text);
    if (answer && form_.tool_use != ToolUse::None && !read_bare_calls(*answer)) read_tagged_calls(*answer);
    if (answer) reply_.content = shown(*answer);
    if (reply_.calls.empty()) return std::move(reply_);
    if (!form_.several_calls) reply_.calls.resize(1);
    const std::string remark(trim(reply_.content.value_or(""), kSpace));
    reply_.content = remark.empty() ? std::nullopt : std::optional(remark);
    return std::move(reply_);
  }

 private:
  // The completion's text, with each special token in its place and in brackets.
  std::string with_special_tokens(const Completion& completion) const {
    const std::string& text = completion.text;
    std::string result;
    std::string decoded;  // As the engine decoded it, before any cut.
    Utf8Stream stream;
    size_t copied = 0;
    for (const int32_t token : completion.tokens) {
      const std::string_view bytes = tokenizer_.bytes_of(token);
      const bool special = tokenizer_.is_special(token);
      if (!special || !skips_special_) stream.append(bytes, decoded);
      if (decoded.size() > text.size()) break;
      if (!special) continue;
      result.append(text, copied, decoded.size() - (skips_special_ ? 0 : bytes.size()) - copied);
      result += kSpecialBegin + std::string(bytes) + kSpecialEnd;
      copied = decoded.size();
    }
    return result.append(text, copied);
  }

  std::string spelled(std::string_view marker) const {
    const auto& special = tokenizer_.named_tokens().special;
    const auto found = special.find(marker);
    return found == special.end()
               ? std::string(marker)
               : kSpecialBegin + std::string(tokenizer_.bytes_of(found->second)) + kSpecialEnd;
  }

  std::string shown(std::string_view text) const {
    std::string result;
    while (!text.empty()) {
      result += take_until({&kSpecialBegin, 1}, text);
      const std::string_view special = take_until({&kSpecialEnd, 1}, text);
      if (!skips_special_) result += special;
    }
    return result;
  }

  // This and the next return what is left of the text for the answer.
  std::optional<std::string> read_thinking(std::string_view text) {
    std::string_view rest = form_.constrained ? text : past_space(text);
    const bool thinks = form_.reasoning == Reasoning::Opened ||
                        (form_.reasoning == Reasoning::MayOpen && take(spelled(kThinkOpen), rest));
    if (!thinks) return std::string(text);
    const bool closed = rest.find(spelled(kThinkClose)) != std::string_view::npos;
    reply_.reasoning = trim(shown(take_until(spelled(kThinkClose), rest)), kSpace);
    if (!closed) return std::nullopt;
    take(kAfterThinking, rest);
    return std::string(form_.constrained ? rest : past_space(rest));
  }

  std::optional<std::string> read_channels(std::string_view text) {
    if (text.find(spelled(kChannel)) == std::string_view::npos) return std::string(text);
    std::optional<std::string> answer;
    const auto add = [](std::string_view more, std::optional<std::string>& all) {
      all = all ? *all + "\n" + std::string(more) : std::string(more);
    };
    while (text.find(spelled(kMessageBody)) != std::string_view::npos) {
      std::string_view header = take_until(spelled(kMessageBody), text);
      const bool is_final = header.find(spelled(kChannel) + "final") != std::string_view::npos;
      const std::string_view body =
          is_final && form_.constrained ? std::exchange(text, {}) : take_until(spelled(kMessageEnd), text);
      const bool is_analysis = header.find(spelled(kChannel) + "analysis") != std::string_view::npos;
      take_until("to=functions.", header);
      const std::string_view arguments = leading_object(past_space(body));
      if (!header.empty() && form_.tool_use != ToolUse::None && Json::accept(arguments)) {
        reply_.calls.push_back(
            {std::string(header.substr(0, header.find_first_of(" \n<\xff"))), std::string(arguments)});
      } else {
        add(is_analysis ? shown(body) : body, is_analysis ? reply_.reasoning : answer);
      }
    }
    return answer;
  }

  // Llama 3 answers with nothing but its calls. An answer that merely is JSON names no tool that was offered.
  bool read_bare_calls(std::string& answer) {
    std::string_view text = past_space(answer);
    take(spelled("<|python_tag|>"), text);
    std::vector<ToolCall> calls;
    do {
      text = past_space(text);
      std::optional<ToolCall> call = take_call(text);
      if (!call || std::ranges::count(form_.tool_names, call->name) == 0) return false;
      calls.push_back(std::move(*call));
    } while (take(";", text) || text.starts_with('{'));
    if (!text.empty() && text[0] != kSpecialBegin) return false;
    reply_.calls.insert(reply_.calls.end(), calls.begin(), calls.end());
    answer = std::string(text);
    return true;
  }

  // What is not a whole call stays in the answer.
  void read_tagged_calls(std::string& answer) {
    const std::string open = spelled(kCallOpen);
    if (form_.constrained && !answer.starts_with(open)) return;
    std::string remaining;
    std::string_view text = answer;
    for (size_t at = text.find(open); at != std::string_view::npos; at = text.find(open)) {
      std::string_view rest = past_space(text.substr(at + open.size()));
      std::optional<ToolCall> call = take_call(rest);
      const bool is_whole =
          call && (take(spelled(kCallClose), rest) || rest.empty() || rest[0] == kSpecialBegin);
      remaining += text.substr(0, is_whole ? at : at + open.size());
      text = is_whole ? rest : text.substr(at + open.size());
      if (is_whole) reply_.calls.push_back(std::move(*call));
    }
    answer = remaining.append(text);
  }

  const ReplyForm& form_;
  const Tokenizer& tokenizer_;
  bool skips_special_;
  Reply reply_;
};

}  // namespace

Reply read_reply(const Completion& completion, const ReplyForm& form, const Tokenizer& tokenizer,
                 bool skips_special) {
  return ReplyReader(form, tokenizer, skips_special).read(completion);
}

}  // namespace lockstep
