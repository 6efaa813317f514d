#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Commands that run the Python `program`, one for each interpreter that may have the `module` which it needs,
// in the order in which to try them. In one that lacks it, the command ends with status kNoSuchProgram.
std::vector<std::vector<std::string>> python_commands(std::string_view program, std::string_view module);

}  // namespace lockstep
