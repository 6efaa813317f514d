#pragma once

#include <atomic>

#include "protocol/reply.h"
#include "text/chat/renderer.h"

namespace lockstep {

struct ChatOptions {
  std::string template_source;  // In place of the model's, unless it is empty.
  bool use_generation_config = true;
  TemplateTime time;
};

struct ChatPrompt {
  std::vector<std::string> pieces;              // Of its text, as Tokenizer::encode_pieces() takes them.
  std::span<const std::string> control_tokens;  // Valid while the ChatModel lives.
  ReplyForm reply;
  std::string warning;        // Of the prompt.
  std::string reply_warning;  // Matters only if an answer is generated.
};

// A model's side of a chat: its template and its default settings. Its files are read at once, but what is
// wrong with them matters only to chat requests. Safe to share between threads.
class ChatModel {
 public:
  struct Files {
    const Tokenizer* tokenizer = nullptr;  // It must outlive this.
    std::filesystem::path tokenizer_folder;
    std::filesystem::path model_folder;
  };
  ChatModel(const Files& files, const ChatOptions& options, const FieldDefaults& flags);

  bool has_template() const { return renderer_.has_value(); }
  // Throws an Error that says why, if no chat can run. The first call logs which defaults are the model's.
  void start();
  // What chat results depend on besides flags, for --resume: these two items.
  static constexpr const char* kTemplateItem = "the chat template";
  static constexpr const char* kDefaultsItem = "what chats take from generation_config.json";
  const std::map<std::string, std::string>& identity() const { return identity_; }

  // OpenAI's, under the model's, under the flags.
  const Fields& defaults() const { return defaults_; }
  // Also completes the grammar in `fields`, with the tools and the reasoning.
  ChatPrompt prompt(const OrderedJson& messages, Fields& fields);

 private:
  void take_model_defaults(const std::filesystem::path& file, const FieldDefaults& flags);
  Reasoning reasoning_after(std::string_view prompt, const std::string& source, const OrderedJson& question,
                            bool constrained) const;

  const Tokenizer* tokenizer_;
  ChatTemplates templates_;
  std::optional<ChatRenderer> renderer_;
  std::string problem_;  // With the files.
  Fields defaults_;
  std::string model_defaults_;  // Such as "temperature 0.6, top_p 0.9".
  std::map<std::string, std::string> identity_;
  std::atomic<bool> has_logged_ = false;
};

}  // namespace lockstep
