#include "job/front_end.h"

namespace lockstep {

FrontEnd::FrontEnd(Session& session, const FieldDefaults& defaults, const ChatOptions& options,
                   bool plain_text)
    : chat({session.tokenizer(), session.tokenizer_folder(), session.source().folder()}, options, defaults),
      parser(defaults.fields(), plain_text,
             {session.tokenizer(), session.request_limits(), session.info().start_token, session.grammars(),
              &chat}) {}

}  // namespace lockstep
