#include "core/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <utility>

#include "core/error.h"
#include "core/file.h"

namespace lockstep {
namespace {

std::vector<char*> argument_vector(std::vector<std::string>& command) {
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  return arguments;
}

// Returns posix_spawnp()'s error. With `own_group`, Ctrl-C does not reach the child.
int spawn(std::vector<std::string>& command, int input, int output, bool own_group, pid_t& child) {
  const std::vector<char*> arguments = argument_vector(command);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, own_group ? POSIX_SPAWN_SETPGROUP : 0);
  const int failure = posix_spawnp(&child, arguments[0], &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return failure;
}

void throw_unless_absent(int failure, const std::string& program) {
  errno = failure;
  if (failure != ENOENT && failure != EACCES) fail_errno("run", program);
}

int wait_for(pid_t child, const std::string& program) {
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) fail_errno("wait for", program);
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace

ProcessResult run_process(std::vector<std::string> command) {
  const File output = File::in_memory();
  const File no_input("/dev/null", O_RDONLY);
  pid_t child = 0;
  if (const int failure = spawn(command, no_input.descriptor(), output.descriptor(), false, child)) {
    throw_unless_absent(failure, command[0]);
    return {kNoSuchProgram};
  }
  ProcessResult result{wait_for(child, command[0]), std::string(output.size(), '\0')};
  output.read_at(0, result.output.data(), std::ssize(result.output));
  return result;
}

void replace_process(std::vector<std::string> command) {
  execvp(command[0].c_str(), argument_vector(command).data());
  fail_errno("run", command[0]);
}

HelperProcess::HelperProcess(std::vector<std::string> command) : name_(command[0]) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) fail_errno("connect to", name_);
  const int failure = spawn(command, ends[1], ends[1], true, child_);
  close(ends[1]);
  if (failure == 0) {
    socket_ = ends[0];
    return;
  }
  close(ends[0]);
  child_ = 0;
  throw_unless_absent(failure, name_);
}

HelperProcess::~HelperProcess() {
  if (socket_ >= 0) close(socket_);
  if (child_ == 0) return;
  kill(child_, SIGKILL);
  while (waitpid(child_, nullptr, 0) < 0 && errno == EINTR) continue;
}

std::optional<std::string> HelperProcess::ask(std::string line) {
  if (child_ == 0) return std::nullopt;
  line += '\n';
  for (std::string_view unsent = line; !unsent.empty();) {
    const ssize_t sent = send(socket_, unsent.data(), unsent.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return std::nullopt;
    if (sent > 0) unsent.remove_prefix(sent);
  }
  std::string answer;
  for (std::array<char, 1 << 14> block{}; !answer.ends_with('\n');) {
    const ssize_t received = recv(socket_, block.data(), block.size(), 0);
    if (received == 0 || (received < 0 && errno != EINTR)) return std::nullopt;
    if (received > 0) answer.append(block.data(), received);
  }
  answer.pop_back();
  return answer;
}

int HelperProcess::status() {
  if (child_ != 0) status_ = wait_for(std::exchange(child_, 0), name_);
  return status_;
}

}  // namespace lockstep
