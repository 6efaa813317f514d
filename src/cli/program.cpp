#include "cli/program.h"

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <fstream>
#include <set>

#include "core/error.h"
#include "core/file.h"
#include "core/log.h"
#include "core/parse.h"
#include "core/process.h"
#include "core/version.h"

namespace lockstep {
namespace {

void describe(CLI::App& app, const About& about) {
  app.footer(fmt::format(
      "Example:\n  {}\n\nExit status:\n  0 done\n  1 failed\n  2 wrong usage\n{}  4 stopped by a signal",
      about.example, about.own_exit_status.empty() ? "" : "  " + about.own_exit_status + "\n"));
  app.set_version_flag("--version", fmt::format("lockstep {}", version()));
}

template <class Number>
Number parse_within(const std::string& text, Number lowest, Number highest, const char* kind) {
  const std::optional<Number> value = parse_number<Number>(text);
  if (!value || !(*value >= lowest && *value <= highest)) {
    fail("expected {} from {} to {}, found \"{}\"", kind, lowest, highest, excerpt(text));
  }
  return *value;
}

// vLLM also takes underscores in a flag's name, and -tp, -pp and -dp, none of which CLI11 can declare. It
// wants the arguments last to first.
std::vector<std::string> in_parsers_form(const CLI::App& app, std::vector<std::string> arguments) {
  const std::map<std::string, std::string> short_names = {{"-tp", "--tensor-parallel-size"},
                                                          {"-pp", "--pipeline-parallel-size"},
                                                          {"-dp", "--data-parallel-size"}};
  const auto commands = app.get_subcommands(
      [&](const CLI::App* each) { return !arguments.empty() && each->check_name(arguments[0]); });
  for (size_t i = 1; !commands.empty() && i < arguments.size(); ++i) {
    const std::string typed = arguments[i].substr(0, arguments[i].find('='));
    std::string name = short_names.contains(typed) ? short_names.at(typed) : typed;
    std::ranges::replace(name, '_', '-');
    const CLI::Option* option = name.starts_with('-') ? commands[0]->get_option_no_throw(name) : nullptr;
    if (option == nullptr) continue;
    const bool value_follows = typed == arguments[i] && option->get_items_expected_min() > 0;
    arguments[i].replace(0, typed.size(), name);
    if (value_follows) ++i;
  }
  std::ranges::reverse(arguments);
  return arguments;
}

int parse_and_run(int argc, char** argv, const About& about, const std::function<void(Command&)>& declare,
                  World& world) {
  CLI::App app(about.summary, about.name);
  describe(app, about);
  Command::Action action;
  Command root(app, action);
  declare(root);
  const auto usage_error = [&](const std::string& problem) {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    fail_usage("{}. See {}{} --help", problem, about.name, chosen.empty() ? "" : " " + chosen[0]->get_name());
  };
  try {
    app.parse(in_parsers_form(app, {argv + 1, argv + argc}));
  } catch (const CLI::Success& help_or_version) {
    return world.rank() == 0 ? app.exit(help_or_version) : kExitDone;
  } catch (const CLI::ParseError& error) {
    // CLI11 reports a missing flag before an unknown one, which is often that flag mistyped.
    const std::vector<std::string> unknown = app.remaining(true);
    usage_error(unknown.empty() ? error.what()
                                : fmt::format("unexpected argument \"{}\"", excerpt(unknown[0])));
  }
  if (!action) usage_error("a command is required");
  return action(world);
}

}  // namespace

Command Command::subcommand(const About& about) {
  app_->require_subcommand(0, 1);
  CLI::App* added = app_->add_subcommand(about.name, about.summary);
  describe(*added, about);
  if (!about.other_name.empty()) added->alias(about.other_name);
  return {*added, *chosen_};
}

void Command::action(Action run) {
  app_->callback([chosen = chosen_, run = std::move(run)] { *chosen = run; });
}

void Command::heading(const std::string& title) { app_->option_defaults()->group(title); }

void Command::option(const std::string& name, const std::string& value_name, const std::string& help,
                     Setter set, Count count) {
  const auto set_each = [name, set = std::move(set)](const CLI::results_t& values) {
    try {
      for (const std::string& value : values) set(value);
    } catch (const Error& error) {
      throw CLI::ValidationError(name, error.what());
    }
    return true;
  };
  CLI::Option* option = app_->add_option(name, set_each, help)->type_name(value_name);
  if (count == Count::Required) option->required();
  if (count == Count::Many) option->take_all();
  if (count == Count::Rest) option->required()->expected(1, -1)->take_all()->allow_extra_args();
}

void Command::flag(const std::string& name, const std::string& help, bool& target, bool value) {
  flag(name, help, [&target, value] { target = value; });
}

void Command::flag(const std::string& name, const std::string& help, std::function<void()> set) {
  app_->add_flag_callback(name, std::move(set), help);
}

void Command::text(const std::string& name, const std::string& value_name, const std::string& help,
                   std::string& target, Count count) {
  option(name, value_name, help, [&target](const std::string& value) { target = value; }, count);
}

void Command::integer(const std::string& name, const std::string& help, int64_t& target, int64_t lowest,
                      int64_t highest, Count count) {
  const auto set = [=, &target](const std::string& value) {
    target = parse_within(value, lowest, highest, "a whole number");
  };
  option(name, "N", help, set, count);
}

void Command::number(const std::string& name, const std::string& help, double& target, double lowest,
                     double highest) {
  option(name, "X", help, [=, &target](const std::string& value) {
    target = parse_within(value, lowest, highest, "a number");
  });
}

int run_program(int argc, char** argv, const About& about, const std::function<void(Command&)>& declare) {
  std::optional<World> world;
  try {
    world.emplace();
    Watchdog::take_signals();
  } catch (const std::exception& error) {
    log::write(log::Level::Error, error.what());
    return kExitFailed;
  }
  try {
    const int status = parse_and_run(argc, argv, about, declare, *world);
    world->all().barrier("the other ranks to finish");
    return status;
  } catch (const PeerFailure&) {
    world->fail_with_peer();
  } catch (const UsageError& error) {
    world->fail(kExitUsage, error.what());
  } catch (const std::bad_alloc&) {
    world->fail(kExitFailed, "this host is out of memory. Try a lower --max-batch or --memory-limit");
  } catch (const std::exception& error) {
    world->fail(kExitFailed, error.what());
  }
}

void relaunch_under_mpirun(int64_t ranks, bool reads_stdin) {
  const std::set<std::string> read_by_mpirun = {":",     "-am",    "--am",  "-mca",  "--mca",
                                                "-gmca", "--gmca", "-tune", "--tune"};
  std::vector<std::string> command = {"mpirun", "-q", "--oversubscribe",    "--bind-to",
                                      "none",   "-n", std::to_string(ranks)};
  if (!reads_stdin) command.insert(command.end(), {"--stdin", "none"});  // Or mpirun would swallow it.
  if (geteuid() == 0) command.emplace_back("--allow-run-as-root");
  command.push_back(std::filesystem::read_symlink("/proc/self/exe"));
  std::ifstream own("/proc/self/cmdline");
  own.ignore(std::numeric_limits<std::streamsize>::max(), '\0');
  for (std::string argument; std::getline(own, argument, '\0');) {
    if (read_by_mpirun.contains(argument))
      fail_usage("mpirun would take the argument \"{}\" for its own; join it to its flag with =", argument);
    command.push_back(argument);
  }
  log::info("starting {} ranks with mpirun", ranks);
  replace_process(std::move(command));
}

void print(std::string_view text) { File::standard_output().write(text); }

}  // namespace lockstep
