#include "backend/cuda_loader.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/auxv.h>
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string_view>
#include <utility>

#include "backend/cuda_plugin.h"
#include "backend/pip_libraries.h"
#include "core/error.h"

namespace lockstep {
namespace {

// The program in bin/, or liblockstep.so in lib/.
std::filesystem::path file_of_this_code() {
  Dl_info info;
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&file_of_this_code), &info, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  const bool is_library = object != nullptr && object->l_name[0] != '\0';
  // After `ld.so PROGRAM`, the process's executable is the dynamic linker.
  const bool started_by_linker = getauxval(AT_BASE) == 0;
  return is_library || started_by_linker ? std::filesystem::canonical(info.dli_fname)
                                         : std::filesystem::read_symlink("/proc/self/exe");
}

std::filesystem::path plugin_path() {
  if (const char* named = std::getenv("LOCKSTEP_CUDA_PLUGIN"); named != nullptr && *named != '\0') {
    return std::filesystem::absolute(named);
  }
  return file_of_this_code().parent_path().parent_path() / "lib/liblockstep_cuda.so";
}

template <class Function>
Function* find_entry(void* library, const char* name, const std::string& path) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) fail("{} is not a Lockstep CUDA plug-in: it does not export {}", path, name);
  return reinterpret_cast<Function*>(symbol);
}

// Lazy binding lets the plug-in name the version of a library that is too old to have every symbol. It is
// never closed: back ends and their exceptions point into it.
void* open_plugin(const std::string& path) {
  for (std::string supplied;;) {
    if (void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL)) return library;
    // The message begins with the name of the library that is missing. Once a library of that name is loaded,
    // the dynamic linker takes it without searching.
    const std::string why = dlerror();
    const std::string missing = why.substr(0, why.find(':'));
    if (missing == std::exchange(supplied, missing) || !load_pip_library(missing)) {
      fail(
          "cannot load the CUDA plug-in {}: {}; it needs the cuBLASLt and NCCL that it was built for. Put "
          "their folders on LD_LIBRARY_PATH or, if pip installed them, name that environment's Python in "
          "LOCKSTEP_PYTHON",
          path, why);
    }
  }
}

const CudaPlugin& load_plugin() {
  const std::string path = plugin_path();
  if (!std::filesystem::exists(path)) {
    fail(
        "there is no CUDA plug-in at {}; build with the CUDA Toolkit and NCCL installed, or name the file in "
        "LOCKSTEP_CUDA_PLUGIN",
        path);
  }
  void* library = open_plugin(path);
  const std::string_view stamp =
      find_entry<decltype(lockstep_cuda_stamp)>(library, "lockstep_cuda_stamp", path)();
  if (stamp != plugin_stamp()) {
    fail(
        "the CUDA plug-in {} is from Lockstep {}, but this program is from Lockstep {}; take both from one "
        "build",
        path, excerpt(stamp), plugin_stamp());
  }
  return *find_entry<decltype(lockstep_cuda_plugin)>(library, "lockstep_cuda_plugin", path)();
}

bool has_nvidia_pci_device() {
  std::error_code ignored;
  for (const auto& device : std::filesystem::directory_iterator("/sys/bus/pci/devices", ignored)) {
    std::string vendor;
    std::ifstream(device.path() / "vendor") >> vendor;
    if (vendor == "0x10de") return true;
  }
  return false;
}

}  // namespace

bool may_have_gpu() {
  const char* plugin = std::getenv("LOCKSTEP_CUDA_PLUGIN");
  // The driver stays loaded, since the plug-in is about to need it.
  return (plugin != nullptr && *plugin != '\0') || has_nvidia_pci_device() ||
         dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) != nullptr;
}

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options) {
  return load_plugin().make_backend(options);
}

std::vector<std::string> describe_cuda() { return load_plugin().describe(); }

std::vector<std::string> describe_cuda_files() {
  using Paths = std::vector<std::filesystem::path>;
  Paths paths = {file_of_this_code(), plugin_path()};
  const auto add_if_nvidias = [](dl_phdr_info* loaded, size_t, void* list) {
    const std::string name = std::filesystem::path(loaded->dlpi_name).filename();
    if (name.starts_with("libcuda.") || name.starts_with("libcublasLt.") || name.starts_with("libnccl."))
      static_cast<Paths*>(list)->emplace_back(loaded->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(add_if_nvidias, &paths);
  std::vector<std::string> lines;
  for (const std::filesystem::path& path : paths) {
    struct stat file{};
    // A file that was deleted since it was loaded has no size or date, which is no reason to stop a job.
    if (stat(path.c_str(), &file) != 0) continue;
    lines.push_back(fmt::format("{}: {} bytes, written at {}",
                                std::filesystem::canonical(path).filename().string(), file.st_size,
                                file.st_mtime));
  }
  return lines;
}

}  // namespace lockstep
