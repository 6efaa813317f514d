#pragma once

#include "engine/runtime/session.h"
#include "job/job_input.h"
#include "protocol/request_parser.h"

namespace lockstep {

// What turns requests for a session's model into work for its engine. Making one is collective, since it
// needs the memory plan, but only rank 0 uses it.
struct FrontEnd {
  FrontEnd(Session& session, const FieldDefaults& defaults, const ChatOptions& options, bool plain_text);

  // Throws an Error for what would fail many of the input's requests alike.
  void check_before(const JobInput& input);

  ChatModel chat;
  RequestParser parser;
};

}  // namespace lockstep
