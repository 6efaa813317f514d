#pragma once

#include "core/lines.h"
#include "protocol/chat_model.h"
#include "protocol/label.h"
#include "text/grammar/grammar.h"

namespace lockstep {

inline constexpr int64_t kLongestRequestLine = 16 << 20;

// A line of the input, with the names by which its result is joined to it.
struct InputLine {
  Line line;
  int64_t position = 0;    // Among the input's requests, from 0. It gives default ids and seeds.
  int64_t place = 0;       // Among the job's results, from 0. In a shard it is lower than the position.
  std::string custom_id;   // As JSON.
  bool enveloped = false;  // It came in the OpenAI Batch envelope.
};

struct ParsedLine {
  Label label;
  std::vector<Request> requests;  // One for each prompt or continuation; none if the line is refused.
};

// Checks and tokenizes requests, for jobs and the library alike. Safe to share between threads.
class RequestParser {
 public:
  struct Model {
    const Tokenizer* tokenizer = nullptr;
    RequestLimits limits;
    std::optional<int32_t> start_token;
    GrammarCache* grammars = nullptr;  // Without it, grammars are not checked.
    ChatModel* chat = nullptr;         // Never null.

    const Tokenizer& tokenizer_for(const char* field) const;  // Throws if there is none.
  };
  // With `plain_text` each line is a prompt, not JSON.
  RequestParser(Fields defaults, bool plain_text, const Model& model);

  // Throws an Error if the defaults alone would fail every request, as a schema that is refused does.
  void check_defaults() const;

  // These never throw for what they are given: a bad request comes back with its error.
  ParsedLine parse(const InputLine& input) const;
  // For a request that was never text. Its `position` gives it a seed, if it has none.
  ParsedLine parse(const OrderedJson& body, int64_t position) const;

 private:
  void parse_body(const OrderedJson& body, ParsedLine& parsed) const;
  void add_prompts(const OrderedJson& prompt, const Fields& fields, ParsedLine& parsed) const;
  void add_chat(const OrderedJson& messages, Fields& fields, ParsedLine& parsed) const;
  void add_request(Request request, ParsedLine& parsed) const;
  void add_prompt(const OrderedJson& prompt, const Fields& fields, ParsedLine& parsed) const;
  Tokens encode_prompt(const std::string& text, bool add_special, Label& label) const;
  void add_scoring(const OrderedJson& body, Fields& fields, ParsedLine& parsed) const;
  void add_bad_word(const std::string& word, Decoding& decoding) const;

  Fields defaults_;
  bool plain_text_;
  Model model_;
};

}  // namespace lockstep
