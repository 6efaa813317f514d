#include "text/grammar/ebnf.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "text/utf8.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kLongestRules = 1 << 20;
constexpr size_t kMostTextsInARule = 64;
constexpr size_t kLongestInlineClass = 400;  // A longer one, such as all letters, gets a rule.

std::string class_member(char32_t character) {
  const auto code = static_cast<uint32_t>(character);
  if (code < 0x80 && std::isalnum(static_cast<int>(code)) != 0) return {static_cast<char>(code)};
  return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

}  // namespace

std::string string_literal(std::string_view text) {
  std::string written = "\"";
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') written += '\\';
    written += static_cast<unsigned char>(byte) < ' ' ? class_member(byte) : std::string{byte};
  }
  return written + '"';
}

std::string character_class(const CharSet& characters) {
  std::string written = "[";
  for (const auto [first, last] : characters.ranges())
    written += first == last ? class_member(first) : class_member(first) + "-" + class_member(last);
  return written + "]";
}

std::string repeated(const std::string& item, int64_t least, int64_t most) {
  if (most == 0) return R"("")";
  if (most != kUnbounded) return fmt::format("{}{{{},{}}}", item, least, most);
  return least == 0 ? item + "*" : fmt::format("{}{{{},}}", item, least);
}

Expression any_of(const std::vector<Expression>& options) {
  std::vector<std::string_view> possible;
  for (const Expression& option : options) {
    if (option) possible.emplace_back(*option);
  }
  if (possible.empty()) return std::nullopt;
  return fmt::format("({})", fmt::join(possible, " | "));
}

void Rules::define(const std::string& name, const std::string& body) {
  text_ += name + " ::= " + body + "\n";
  if (text_.size() > kLongestRules) fail("its grammar passes the limit of {} MiB", kLongestRules >> 20);
}

std::string Rules::add(const std::string& body) {
  const auto [entry, is_new] = names_.try_emplace(body);
  if (is_new) define(entry->second = reserve(), body);
  return entry->second;
}

// A long list is split by first character into a tree of rules. In one rule, XGrammar would give up merging
// the texts' beginnings, and then follow each by itself.
Expression Rules::add_texts(std::vector<std::string_view> texts) {
  std::ranges::sort(texts);
  texts.erase(std::ranges::unique(texts).begin(), texts.end());
  std::vector<Expression> options;
  for (auto first = texts.begin(); first != texts.end();) {
    const std::string_view start =
        first->empty() || texts.size() <= kMostTextsInARule ? "" : text::first_character(*first);
    const auto end = start.empty() ? first + 1 : std::find_if(first, texts.end(), [&](std::string_view each) {
      return !each.starts_with(start);
    });
    // What the first and last of a sorted group share, all of it does.
    std::string_view shared = *first;
    while (!(end - 1)->starts_with(shared)) shared.remove_suffix(text::last_character(shared).size());
    std::vector<std::string_view> rests;
    for (; first != end; ++first) rests.push_back(first->substr(shared.size()));
    options.emplace_back(string_literal(shared) +
                         (rests.size() > 1 ? " " + add_texts(std::move(rests)).value() : ""));
  }
  const Expression body = any_of(options);
  return body ? Expression(add(*body)) : std::nullopt;
}

Expression Rules::add(const Automaton& automaton, const std::function<std::string(const CharSet&)>& spell,
                      const std::string& ending) {
  if (automaton.empty()) return std::nullopt;
  std::vector<std::string> names(automaton.size());
  for (std::string& name : names) name = reserve();
  for (size_t state = 0; state < automaton.size(); ++state) {
    std::vector<std::string> options;
    if (automaton[state].accepts) options.push_back(ending);
    for (const auto& [target, characters] : automaton[state].edges) {
      const std::string spelled = spell(characters);
      options.push_back((spelled.size() > kLongestInlineClass ? add(spelled) : spelled) + " " +
                        names[target]);
    }
    define(names[state], fmt::format("{}", fmt::join(options, " | ")));
  }
  return names[0];
}

}  // namespace lockstep::grammar
