#pragma once

#include "job/job_input.h"
#include "job/request_fields.h"
#include "text/tokenizer.h"

namespace lockstep {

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
  std::string warning;
  std::string error;  // Why the request is refused, if it is.
};

struct ParsedLine {
  Label label;
  std::vector<Request> requests;  // One for each prompt; none if the line is refused.
};

// Turns lines of input into requests that the engine will take. Safe to share between threads.
class RequestParser {
 public:
  struct Model {
    const Tokenizer* tokenizer = nullptr;
    RequestLimits limits;
    std::optional<int32_t> start_token;
  };
  // With `plain_text` each line is a prompt, not JSON.
  RequestParser(Fields defaults, bool plain_text, const Model& model);

  // Never throws for what a line holds: a bad request comes back with its error.
  ParsedLine parse(const InputLine& input) const;

 private:
  void parse_body(const Json& body, ParsedLine& parsed) const;
  void add_prompt(const Json& prompt, const Fields& fields, ParsedLine& parsed) const;
  Tokens encode_prompt(const std::string& text, bool add_special, Label& label) const;
  const Tokenizer& tokenizer_for(const char* field) const;
  void add_bad_word(const std::string& word, Decoding& decoding) const;

  Fields defaults_;
  bool plain_text_;
  Model model_;
};

}  // namespace lockstep
