#include "fuzz.h"
#include "text/grammar/translate.h"

// The input is a schema if it begins with a brace, and otherwise a regex.
void lockstep::fuzz::run(std::string_view input) {
  static const std::unique_ptr<Tokenizer> tokenizer = load_tokenizer(LOCKSTEP_FIXTURES "/gptj");
  std::string text;  // A request's JSON has been checked to be UTF-8.
  Utf8Stream().append(input, text);
  const auto kind = text.starts_with('{') ? GrammarSpec::Kind::JsonSchema : GrammarSpec::Kind::Regex;
  require(grammar::translate({kind, text}, *tokenizer).answer.find("root ::= ") != std::string::npos,
          "a grammar has a root");
}
