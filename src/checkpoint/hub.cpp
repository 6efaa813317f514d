#include "checkpoint/hub.h"

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <sstream>

#include "checkpoint/hub_program.h"
#include "core/error.h"
#include "core/file.h"
#include "core/json.h"
#include "core/log.h"
#include "core/process.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Python puts the current folder on its path, and code that merely lies there must not be loaded.
constexpr const char* kPreamble = R"(
import sys
sys.path = [folder for folder in sys.path if folder]
import importlib.util
if not importlib.util.find_spec("huggingface_hub"):
    sys.exit(127)
)";

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// In the order in which they are tried.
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
  std::erase(found, "");
  return found;
}

// What python/lockstep/_hub.py prints.
Json ask_hub_library(const std::vector<std::string>& question) {
  for (const std::string& python : pythons()) {
    std::vector<std::string> command = {python, "-c", std::string(kPreamble) + kHubProgram};
    command.insert(command.end(), question.begin(), question.end());
    const auto [status, output] = run_process(command);
    if (status == kNoSuchProgram) continue;
    if (status != 0) fail("huggingface_hub failed in {}, with status {}; update it with pip", python, status);
    return parse_json(output, "huggingface_hub's answer");
  }
  return {{"error",
           "a hub name needs a Python that has huggingface_hub. Install it with `pip install "
           "huggingface_hub`, or name such a Python in LOCKSTEP_PYTHON"}};
}

}  // namespace

fs::path resolve_model(const std::string& folder_or_hub_name, Fetch what, const std::string& revision) {
  const std::string& name = folder_or_hub_name;
  std::error_code ignored;
  if (fs::is_directory(name, ignored)) {
    if (!revision.empty() && revision != "main")
      fail_usage("--revision {} is for a hub name, but {} is a folder", excerpt(revision), name);
    return name;
  }
  if (fs::exists(name, ignored)) fail("{} is a file; expected the folder that holds it", name);
  if (name.empty() || name.find_first_of("./~") == 0 || std::ranges::count(name, '/') > 1)
    fail("there is no folder \"{}\"", name);

  // A mistyped models/gpt2 must not download what a stranger has published under that name.
  const bool may_download = !fs::is_directory(fs::path(name).parent_path(), ignored);
  log::info("asking huggingface_hub for {}{}", what == Fetch::Model ? "" : "the tokenizer of ", name);
  const Json answer =
      ask_hub_library({name, revision.empty() ? "main" : revision,
                       what == Fetch::Model ? "model" : "tokenizer", may_download ? "hub" : "cache"});
  if (answer.contains("error")) fail("there is no folder \"{}\", and {}", name, answer.value("error", ""));
  if (const std::string doubt = answer.value("warning", ""); !doubt.empty())
    log::warn("{} runs without files that it may have: {}", name, doubt);
  return answer.value("folder", "");
}

}  // namespace lockstep
