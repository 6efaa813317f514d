#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "core/exit_status.h"
#include "parallel/world.h"

namespace CLI {
class App;
}

// What all programs share: flags, --help and --version, and ending with one message and the right status.
namespace lockstep {

struct About {
  std::string name;
  std::string summary;
  std::string example;
  std::string other_name;       // Of a subcommand, if it has one.
  std::string own_exit_status;  // Such as "3 done, but ...", if it has one.
};

// Declares a command's arguments. A name without dashes is positional; "--a,--b" gives two names. What the
// arguments are stored in must outlive run_program().
class Command {
 public:
  // Rest takes all positional arguments that are left.
  enum class Count { Optional, Required, Many, Rest };
  using Setter = std::function<void(const std::string&)>;
  // Runs on every rank once the arguments are read, and returns the exit status.
  using Action = std::function<int(World&)>;

  Command(CLI::App& app, Action& chosen) : app_(&app), chosen_(&chosen) {}

  Command subcommand(const About& about);
  void action(Action run);
  void heading(const std::string& title);  // In --help, over the flags that follow.

  // `set` throws an Error for a bad value; the flag's name is put before its text.
  void option(const std::string& name, const std::string& value_name, const std::string& help, Setter set,
              Count count = Count::Optional);
  void flag(const std::string& name, const std::string& help, std::function<void()> set);
  void flag(const std::string& name, const std::string& help, bool& target, bool value = true);
  void text(const std::string& name, const std::string& value_name, const std::string& help,
            std::string& target, Count count = Count::Optional);
  void integer(const std::string& name, const std::string& help, int64_t& target, int64_t lowest,
               int64_t highest, Count count = Count::Optional);
  void number(const std::string& name, const std::string& help, double& target, double lowest,
              double highest);

 private:
  CLI::App* app_;
  Action* chosen_;
};

int run_program(int argc, char** argv, const About& about, const std::function<void(Command&)>& declare);

// Replaces this process by an mpirun of `ranks` copies of it, with the same arguments.
[[noreturn]] void relaunch_under_mpirun(int64_t ranks, bool reads_stdin);

// To stdout, at once. Throws an Error if it cannot be written.
void print(std::string_view text);

}  // namespace lockstep
