#include "text/grammar/translate.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/grammar/regex.h"
#include "text/grammar/schema_rules.h"
#include "text/pattern.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kLongestSource = 256 << 10;
constexpr int kLongestRun = 300;

// Adds what `translate` is about to the text of its Error.
std::string about(std::string_view item, const std::function<std::string()>& translate) {
  try {
    return translate();
  } catch (const Error& error) {
    fail("{} is refused: {}", item, error.what());
  }
}

// A grammar's texts never match a special token, so one is named by its id.
std::string marker(std::string_view text, const Tokenizer& tokenizer) {
  const auto& special = tokenizer.named_tokens().special;
  const auto found = special.find(text);
  return found == special.end() ? string_literal(text) : fmt::format("Token({})", found->second);
}

// Any text up to and including the first `end`.
std::string text_until(std::string_view end, const Tokenizer& tokenizer, Rules& rules) {
  if (tokenizer.named_tokens().special.contains(end))
    return character_class(CharSet::all()) + "* " + marker(end, tokenizer);
  Languages languages;
  const Language reaching_end = languages.sequence(Languages::kAnything, languages.literal(end));
  const Language going_past =
      languages.sequence(reaching_end, languages.repeat(languages.one_of(CharSet::all()), 1, kUnbounded));
  return rules.add(languages.automaton(languages.both({reaching_end, languages.all_but(going_past)})))
      .value();
}

std::string lead_of(Reasoning reasoning, const Tokenizer& tokenizer) {
  if (reasoning == Reasoning::None) return "";
  Rules rules;
  if (reasoning == Reasoning::Channels) {
    const auto header = [&](std::string_view channel) {
      return fmt::format("{} {} {}", marker(kChannel, tokenizer), string_literal(channel),
                         marker(kMessageBody, tokenizer));
    };
    return rules.with_root(fmt::format(R"(({} {} {} "assistant")? {})", header("analysis"),
                                       text_until(kMessageEnd, tokenizer, rules),
                                       marker(kMessageStart, tokenizer), header("final")));
  }
  const std::string thinking =
      text_until(kThinkClose, tokenizer, rules) + " " + string_literal(kAfterThinking);
  return rules.with_root(reasoning == Reasoning::Opened
                             ? thinking
                             : fmt::format("({} {})?", marker(kThinkOpen, tokenizer), thinking));
}

std::string choice_of(const std::string& list, Rules& rules) {
  const std::vector<std::string> texts = parse_json(list, "the choices");
  return rules.add_texts({texts.begin(), texts.end()}).value();
}

// XGrammar's time and memory grow steeply with a run of items that may be empty, and it cannot be
// interrupted. So the items of each alternative are counted first.
std::string without_long_runs(const std::string& ebnf) {
  static const text::Pattern kItem =
      text::Pattern::regex(R"re(#.*+|"(?:[^"\\]++|\\.)*+"|\[(?:[^]\\]++|\\.)*+]|::=|[\w.-]++|[|()?*])re");
  std::vector<int> runs = {0};  // For each open parenthesis.
  for (auto found = kItem.find(ebnf); found; found = kItem.find(ebnf, found->end)) {
    const char first = ebnf[found->begin];
    if (first == '(') runs.push_back(0);
    if (first == ')' && runs.size() > 1) runs.pop_back();
    if (first == '|' || first == ':') runs.back() = 0;
    if (std::string_view("(|:#").find(first) == std::string_view::npos)
      runs.back() += first == '?' || first == '*' ? 4 : 1;
    if (runs.back() > kLongestRun)
      fail("one of its alternatives has more than the limit of {} items, where an optional one counts as 5",
           kLongestRun);
  }
  return ebnf;
}

std::string answer_of(const GrammarSpec& spec, std::set<std::string>& unknown_keys) {
  using enum GrammarSpec::Kind;
  if (spec.source.size() > kLongestSource)
    fail("it has {} bytes; the limit is {}", spec.source.size(), kLongestSource);
  if (spec.kind == None || spec.kind == Ebnf) return without_long_runs(spec.source);
  Rules rules;
  Languages languages;
  if (spec.kind == Choice) return rules.with_root(choice_of(spec.source, rules));
  if (spec.kind == Regex) {
    const Expression root =
        rules.add(languages.automaton(parse_regex(languages, spec.source, RegexMatch::Whole)));
    if (!root) fail("no text matches it");
    return rules.with_root(*root);
  }
  JsonSyntax syntax(rules, languages, spec.compact_json);
  return rules.with_root(
      add_schema_rules(parse_ordered_json(spec.source, "its text"), rules, languages, syntax, unknown_keys));
}

std::string calls_of(const GrammarSpec& spec, const Tokenizer& tokenizer,
                     std::set<std::string>& unknown_keys) {
  if (spec.tools.empty()) return "";
  if (spec.tools.size() > kLongestSource)
    fail("the tools' parameters have {} bytes; the limit is {}", spec.tools.size(), kLongestSource);
  const bool tagged = spec.call_form == CallForm::Tagged;
  Rules rules;
  Languages languages;
  JsonSyntax syntax(rules, languages, spec.compact_json);
  std::vector<Expression> options;
  const OrderedJson tools = parse_ordered_json(spec.tools, "the tools");
  for (const auto& tool : tools.items()) {
    const std::string arguments =
        about(fmt::format("the schema of the tool \"{}\"", excerpt(tool.key())),
              [&] { return add_schema_rules(tool.value(), rules, languages, syntax, unknown_keys); });
    const std::string start = fmt::format(R"({{"name": {}, "{}": )", json_text(Json(tool.key())),
                                          tagged ? "arguments" : "parameters");
    options.emplace_back(fmt::format(R"({} {} "}}")", string_literal(start), arguments));
  }
  const std::string call = rules.add(any_of(options).value());
  if (!tagged) return rules.with_root(call);
  const std::string in_tags = rules.add(fmt::format(R"({} "\n" {} "\n" {})", marker(kCallOpen, tokenizer),
                                                    call, marker(kCallClose, tokenizer)));
  return rules.with_root(spec.several_calls ? fmt::format(R"({0} ("\n" {0})*)", in_tags) : in_tags);
}

}  // namespace

Translation translate(const GrammarSpec& spec, const Tokenizer& tokenizer) {
  constexpr const char* kNames[] = {"", "the JSON schema", "the regex", "the list of choices", "the grammar"};
  Translation result{lead_of(spec.reasoning, tokenizer)};
  result.answer =
      about(kNames[static_cast<int>(spec.kind)], [&] { return answer_of(spec, result.unknown_keys); });
  result.calls = calls_of(spec, tokenizer, result.unknown_keys);
  return result;
}

}  // namespace lockstep::grammar
