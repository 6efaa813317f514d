#pragma once

#include "protocol/request_parser.h"

namespace lockstep {

// A parsed line as one block of bytes, in which it waits for its turn or travels to a replica.
std::string pack_line(const ParsedLine& parsed);
ParsedLine unpack_line(std::string_view packed);

}  // namespace lockstep
