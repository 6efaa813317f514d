#pragma once

#include <optional>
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

// Runs a program from PATH in place of this one.
[[noreturn]] void replace_process(std::vector<std::string> command);

// A running program that answers each line of its standard input with one of its standard output. It must
// end when its input does, and so never outlives this process.
class HelperProcess {
 public:
  explicit HelperProcess(std::vector<std::string> command);
  HelperProcess(const HelperProcess&) = delete;
  ~HelperProcess();

  // Neither line has its newline. Nothing if the program has ended, or could not be started.
  std::optional<std::string> ask(std::string line);
  // Once ask() has given nothing: as ProcessResult::status.
  int status();

 private:
  std::string name_;
  int socket_ = -1;  // Unlike a pipe, it can be written without the risk of SIGPIPE.
  int child_ = 0;    // 0 once it has been waited for.
  int status_ = kNoSuchProgram;
};

}  // namespace lockstep
