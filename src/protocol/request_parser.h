#pragma once

#include "core/lines.h"
#include "protocol/fields.h"
#include "text/tokenizer.h"

namespace lockstep {

inline constexpr int64_t kLongestRequestLine = 16 << 20;

// A line of the input, with the names by which its result is joined to it.
struct InputLine {
  Line line;
  int64_t position = 0;    // Among the job's requests, from 0.
  std::string custom_id;   // As JSON.
  bool enveloped = false;  // It came in the OpenAI Batch envelope.
};

// What a result line shows of one prompt.
struct PromptLabel {
  int64_t length = 0;  // In tokens.
  // Only with `echo`.
  Tokens tokens;
  std::optional<std::string> text;  // None for a prompt that came as ids.
};

// What a result line needs besides the engine's Results.
struct Label {
  int64_t position = 0;
  int64_t line = 0;
  std::string custom_id;  // As JSON.
  bool enveloped = false;
  std::string model;  // As the request names it, if it does.
  std::vector<PromptLabel> prompts;
  std::optional<int64_t> logprobs;
  std::optional<int64_t> prompt_logprobs;
  bool echo = false;
  std::string warning;  // Names the settings that had no effect.
  std::string error;    // Why the request is refused, if it is.
};

struct ParsedLine {
  Label label;
  std::vector<Request> requests;  // One for each prompt; none if the line is refused.
};

// Checks and tokenizes requests, for jobs and the library alike. Safe to share between threads.
class RequestParser {
 public:
  struct Model {
    const Tokenizer* tokenizer = nullptr;
    RequestLimits limits;
    std::optional<int32_t> start_token;
  };
  // With `plain_text` each line is a prompt, not JSON.
  RequestParser(Fields defaults, bool plain_text, const Model& model);

  // These never throw for what they are given: a bad request comes back with its error.
  ParsedLine parse(const InputLine& input) const;
  // For a request that was never text. Its `position` gives it a seed, if it has none.
  ParsedLine parse(const OrderedJson& body, int64_t position) const;

 private:
  void parse_body(const OrderedJson& body, ParsedLine& parsed) const;
  void add_prompt(const OrderedJson& prompt, const Fields& fields, ParsedLine& parsed) const;
  Tokens encode_prompt(const std::string& text, bool add_special, Label& label) const;
  const Tokenizer& tokenizer_for(const char* field) const;
  void add_bad_word(const std::string& word, Decoding& decoding) const;

  Fields defaults_;
  bool plain_text_;
  Model model_;
};

}  // namespace lockstep
