#include <nlohmann/json.hpp>

#include "fuzz.h"
#include "job/job_input.h"
#include "protocol/result_line.h"

void lockstep::fuzz::run(std::string_view input) {
  static const std::unique_ptr<Tokenizer> tokenizer = load_tokenizer(LOCKSTEP_FIXTURES "/gptj");
  static GrammarCache grammars(*tokenizer, tokenizer->size());
  static ChatModel chat({tokenizer.get()}, {.template_source = "{{ messages }}{{ tools }}"}, {});
  const RequestParser::Model model{tokenizer.get(),
                                   {.vocab = tokenizer->size(), .max_length = 128, .has_tokenizer = true},
                                   0,
                                   &grammars,
                                   &chat};
  JobInput lines{std::string(input)};
  while (const std::optional<InputLine> line = lines.next()) {
    for (const bool plain_text : {false, true}) {
      const Label label = RequestParser({}, plain_text, model).parse(*line).label;
      if (label.error.empty()) continue;
      const Json record = Json::parse(format_result(label, {}, {}).text, nullptr, false);
      require(record.is_object(), "an error record is JSON, whatever its line held");
      require(record["custom_id"] == Json::parse(line->custom_id),
              "--resume expects the id that the result gets");
    }
  }
}
