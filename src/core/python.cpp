#include "core/python.h"

#include <fmt/core.h>

#include <cstdlib>
#include <sstream>

#include "core/build_paths.h"
#include "core/file.h"
#include "core/process.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Python puts the current folder on its path, and code that merely lies there must not be loaded. The
// program comes as an argument, because too old a Python could not even compile it.
constexpr const char* kPreamble = R"(
import sys
sys.path = [folder for folder in sys.path if folder]
import importlib.util
if sys.version_info < (3, 9) or not importlib.util.find_spec("{}"):
    sys.exit({})
exec(sys.argv.pop(1))
)";

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::vector<std::string> pythons() {
  std::vector<std::string> found = {environment("LOCKSTEP_PYTHON")};
  // Not for an installed program: on its machine, anyone might own that path.
  std::error_code absent;
  if (fs::equivalent(program_folder().parent_path(), kBuildFolder, absent)) found.emplace_back(kSetUpPython);
  // An `hf` that pipx or uv installed has an environment of its own.
  std::istringstream path(environment("PATH"));
  for (std::string folder; std::getline(path, folder, ':');) {
    const fs::path program = fs::canonical(fs::path(folder) / "hf", absent);
    if (folder.starts_with('/') && !absent) found.push_back(program.parent_path() / "python3");
  }
  found.emplace_back("python3");
  found.emplace_back(kSystemPython);
  std::erase(found, "");
  return found;
}

}  // namespace

std::vector<std::vector<std::string>> python_commands(std::string_view program, std::string_view module) {
  const std::string preamble = fmt::format(kPreamble, module, kNoSuchProgram);
  std::vector<std::vector<std::string>> commands;
  for (const std::string& python : pythons())
    commands.push_back({python, "-c", preamble, std::string(program)});
  return commands;
}

}  // namespace lockstep
