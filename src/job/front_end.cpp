#include "job/front_end.h"

#include "core/error.h"
#include "core/log.h"

namespace lockstep {

FrontEnd::FrontEnd(Session& session, const FieldDefaults& defaults, const ChatOptions& options,
                   bool plain_text)
    : chat({session.tokenizer(), session.tokenizer_folder(), session.source().folder()}, options, defaults),
      parser(defaults.fields(), plain_text,
             {session.tokenizer(), session.request_limits(), session.info().start_token, session.grammars(),
              &chat}) {}

// A file's chats are known beforehand. Error records for all of them would say one thing many times, and
// would stay when the job is resumed. But a model without a template can still run the file's other requests.
void FrontEnd::check_before(const JobInput& input) {
  parser.check_defaults();
  const std::optional<InputDigest>& digest = input.digest();
  if (!digest || digest->chats == 0) return;
  try {
    chat.start();
  } catch (const Error& error) {
    if (chat.has_template() || digest->chats == digest->requests) throw;
    log::warn("{} chat request(s) will get an error record: {}", digest->chats, error.what());
  }
}

}  // namespace lockstep
