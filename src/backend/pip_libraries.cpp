#include "backend/pip_libraries.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <vector>

#include "core/error.h"
#include "core/log.h"
#include "core/process.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// Python's sys.path, less the current folder: code that merely lies there must not be loaded. For the same
// reason the command imports only a built-in module.
std::vector<fs::path> python_package_folders() {
  const char* named = std::getenv("LOCKSTEP_PYTHON");
  const char* python = named != nullptr && *named != '\0' ? named : "python3";
  std::istringstream lines(run_process({python, "-c", R"(import sys; print(*sys.path, sep="\n"))"}).output);
  std::vector<fs::path> folders;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('/')) folders.emplace_back(line);
  }
  return folders;
}

}  // namespace

bool load_pip_library(const std::string& name) {
  if (name.find('/') != std::string::npos) return false;
  static const std::vector<fs::path> kFolders = python_package_folders();
  std::error_code absent;
  for (const fs::path& folder : kFolders) {
    // nvidia/cu13/lib, nvidia/cublas/lib, nvidia/nccl/lib and so on.
    for (const fs::directory_entry& package : fs::directory_iterator(folder / "nvidia", absent)) {
      const fs::path library = package.path() / "lib" / name;
      if (!fs::exists(library, absent)) continue;
      if (dlopen(library.c_str(), RTLD_LAZY | RTLD_LOCAL) == nullptr)
        fail("cannot load {}, which the CUDA plug-in needs: {}", library.string(), dlerror());
      log::debug("took {} from pip's packages", library.string());
      return true;
    }
  }
  return false;
}

}  // namespace lockstep
