#pragma once

#include "engine/engine.h"
#include "protocol/request_parser.h"

namespace lockstep {

// Calls `done` once every prompt of the line has its result; at once for a line that is refused.
void submit_line(Engine& engine, ParsedLine parsed, std::function<void(Label, std::vector<Result>)> done);

}  // namespace lockstep
