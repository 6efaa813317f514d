#pragma once

#include <string>
#include <vector>

namespace lockstep {

inline constexpr int kNoSuchProgram = 127;

struct ProcessResult {
  int status = 0;  // As a shell gives it: kNoSuchProgram, or 128 plus the number of a signal that ended it.
  std::string output;
};

// Runs a program from PATH, with no shell, and waits for it. It shares standard error with this process, but
// not standard input, which may hold a job's requests.
ProcessResult run_process(std::vector<std::string> command);

}  // namespace lockstep
