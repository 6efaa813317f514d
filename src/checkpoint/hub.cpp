#include "checkpoint/hub.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "checkpoint/folder.h"
#include "checkpoint/hub_program.h"
#include "core/error.h"
#include "core/json.h"
#include "core/log.h"
#include "core/process.h"
#include "core/python.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// What python/lockstep/_hub.py prints.
Json ask_hub_library(const std::vector<std::string>& question) {
  for (std::vector<std::string> command : python_commands(kHubProgram, "huggingface_hub")) {
    command.insert(command.end(), question.begin(), question.end());
    const auto [status, output] = run_process(command);
    if (status == kNoSuchProgram) continue;
    if (status != 0)
      fail("huggingface_hub failed in {}, with status {}; update it with pip", command[0], status);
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
  refuse_gguf(name);
  if (fs::exists(name, ignored)) fail("{} is a file; expected the folder that holds it", name);
  if (name.empty() || name.find_first_of("./~") == 0 || std::ranges::count(name, '/') > 1)
    fail("there is no folder \"{}\"", name);

  // A mistyped models/gpt2 must not download what a stranger has published under that name.
  const bool may_download = !fs::is_directory(fs::path(name).parent_path(), ignored);
  const std::string wanted =
      std::array{"model", "config", "tokenizer", "adapter"}.at(static_cast<size_t>(what));
  log::info("asking huggingface_hub for {}{}", what == Fetch::Model ? "" : "the " + wanted + " of ", name);
  const Json answer =
      ask_hub_library({name, revision.empty() ? "main" : revision, wanted, may_download ? "hub" : "cache"});
  if (answer.contains("error")) fail("there is no folder \"{}\", and {}", name, answer.value("error", ""));
  if (const std::string doubt = answer.value("warning", ""); !doubt.empty())
    log::warn("{} runs without files that it may have: {}", name, doubt);
  return answer.value("folder", "");
}

std::string commit_of(const fs::path& folder) {
  const fs::path whole = folder.empty() ? folder : fs::canonical(folder);
  return whole.parent_path().filename() == "snapshots" ? whole.filename() : "";
}

}  // namespace lockstep
