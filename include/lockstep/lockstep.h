#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

// Lockstep as a library: load a model, submit prompts, and get the results by callback.
namespace lockstep {

// As the flags of `lockstep generate` of the same names. A count of 0 takes the default.
struct ModelOptions {
  std::string model;      // A folder or a hub name.
  std::string tokenizer;  // For a checkpoint that ships none.
  std::string device = "auto";
  std::string dtype = "auto";
  std::string quantize = "none";
  int threads = 0;
  int max_batch = 0;
  std::string chat_template;  // A file, in place of the model's template.
  std::string lora;           // A peft adapter to merge: a folder or a hub name.
  std::string speculate = "auto";
};

// As the request fields of the same names.
struct Prompt {
  std::variant<std::string, std::vector<int32_t>> input;  // Text, or token ids.
  int max_tokens = 16;
  float temperature = 1;  // 0 is greedy.
  int top_k = 0;
  float top_p = 1;
  float repetition_penalty = 1;
  std::optional<uint64_t> seed;  // Unset: derived from the number of prompts submitted before.
  std::vector<std::string> stop;
  bool ignore_eos = false;
};

struct Output {
  std::string error;  // If set, this prompt failed and the rest is empty. Others are not affected.
  std::string text;   // Empty without a tokenizer.
  std::vector<int32_t> token_ids;
  bool stopped = false;  // By an end token or a stop string, rather than by max_tokens.
};

struct Message {
  std::string role;
  std::string content;
};

// As the request fields of the same names. What is unset takes the default of a chat.
struct Chat {
  std::vector<Message> messages;
  std::optional<int> max_tokens;
  std::optional<float> temperature;
  std::optional<uint64_t> seed;
  std::string json_schema;  // If not empty, the answer is JSON that is valid under it.
};

// A loaded model. Use it from the thread that it was given to.
class Generator {
 public:
  // `done` is called once, from within submit() or wait(), and must call neither. Prompts finish in any
  // order. When enough are waiting to fill the batch, this runs the model until there is room.
  virtual void submit(const Prompt& prompt, std::function<void(Output)> done) = 0;
  // Runs the model until all prompts are done.
  virtual void wait() = 0;
  // As submit(). The output's text is the answer's content, without any reasoning.
  virtual void chat(const Chat& chat, std::function<void(Output)> done) = 0;
  // As submit(), for one line of a request file, with any of its fields. `done` gets the line of its result.
  virtual void request(std::string_view json, std::function<void(std::string)> done) = 0;

 protected:
  ~Generator() = default;
};

// Loads the model, calls `use`, waits for its prompts, and frees the model. Failures throw
// std::runtime_error.
//
// Under mpirun the model is split over all ranks. Each calls this, and only rank 0 runs `use`. Lockstep
// starts and ends MPI itself. A failure there, also an exception from `use`, prints one message and ends all
// ranks.
[[gnu::visibility("default")]] void with_model(const ModelOptions& options,
                                               const std::function<void(Generator&)>& use);

}  // namespace lockstep
