#pragma once

#include <mutex>

#include "core/json.h"
#include "core/process.h"
#include "text/chat/chat_template.h"
#include "text/tokenizer.h"

namespace lockstep {

// The moment that a template's strftime_now() shows.
struct TemplateTime {
  int64_t unix_time = 0;
  int64_t utc_offset = 0;  // Seconds by which the local time is ahead.

  static TemplateTime local(int64_t unix_time);
};

// Which Jinja2 chats would use, such as "Jinja2 3.1.6 in /usr/bin/python3". Throws an Error if there is none.
std::string describe_jinja();

// Runs chat templates in Jinja2, in a helper process (render.py) that starts when it is first needed.
// Safe to share between threads.
class ChatRenderer {
 public:
  ChatRenderer(const ChatTemplates& templates, const Tokenizer& tokenizer, TemplateTime time);

  // The tokens that give a conversation its structure: the special ones, and the other added ones that are
  // spelled like those or that a template writes. The tags for reasoning and for calls stand within a turn,
  // and templates look for them in earlier answers.
  const std::vector<std::string>& control_tokens() const { return control_tokens_; }

  // Throws an Error if this machine has no Jinja2 or a template does not compile, and the same from then on.
  void start();

  // `question` is described in render.py. Returns the prompt as Tokenizer::encode_pieces() takes it. Throws
  // an Error if the template raises one or passes a limit.
  std::vector<std::string> render(const OrderedJson& question);

 private:
  void ensure_running();

  std::vector<std::string> control_tokens_;
  std::string setup_;  // The helper's first line.
  std::mutex mutex_;
  std::optional<HelperProcess> helper_;
  bool has_run_ = false;
  std::string failure_;  // Why it cannot start.
};

}  // namespace lockstep
