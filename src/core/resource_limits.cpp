#include "core/resource_limits.h"

#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <optional>
#include <vector>

#include "core/error.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kKibibyte = 1024;

// The number that follows the word `key` in a file, or with no key the one that begins it.
std::optional<int64_t> number_in(const fs::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// The folder of `group` and those of its ancestors. A container's mount may begin part of the way down the
// group's path, so leading names that it lacks are dropped.
std::vector<fs::path> folders_down_to(const fs::path& mount, const fs::path& group) {
  std::vector<fs::path> folders = {mount};
  for (const fs::path& name : group.relative_path()) {
    std::error_code unreadable;
    if (fs::is_directory(folders.back() / name, unreadable)) folders.push_back(folders.back() / name);
  }
  return folders;
}

// The cgroups whose limits bind this process. Version 1 has a tree for each controller, and version 2 has one
// for all, which /proc lists with no controller's name.
std::vector<fs::path> cgroups_of(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    const bool version1 =
        fmt::format(",{},", controllers).find(fmt::format(",{},", controller)) != std::string::npos;
    if (!version1 && !controllers.empty()) continue;
    const fs::path mount = root / "sys/fs/cgroup" / (version1 ? controller : "");
    std::ranges::copy(folders_down_to(mount, group), std::back_inserter(folders));
  }
  return folders;
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* active_cache;  // In memory.stat. The file cache counts as used, but gives way.
  const char* inactive_cache;
};
// Past memory.high a process is not killed, but slowed to a crawl.
constexpr MemoryFiles kMemoryLimits[] = {
    {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"},
    {"memory.max", "memory.current", "active_file", "inactive_file"},
    {"memory.high", "memory.current", "active_file", "inactive_file"}};

int64_t room_in_cgroup(const fs::path& folder, const MemoryFiles& files) {
  const std::optional<int64_t> limit = number_in(folder / files.limit);
  if (!limit) return INT64_MAX;
  const int64_t used = number_in(folder / files.usage).value_or(0) -
                       number_in(folder / "memory.stat", files.active_cache).value_or(0) -
                       number_in(folder / "memory.stat", files.inactive_cache).value_or(0);
  return *limit - std::max<int64_t>(used, 0);
}

int64_t room_under_ulimit(int resource, const char* usage_key) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) fail_errno("read", "this process's memory limits");
  if (limit.rlim_cur >= INT64_MAX) return INT64_MAX;
  const int64_t used = number_in("/proc/self/status", usage_key).value_or(0) * kKibibyte;
  return std::max<int64_t>(static_cast<int64_t>(limit.rlim_cur) - used, 0);
}

// No quota is written as "max" in version 2, and as -1 in version 1.
double quota_of_cgroup(const fs::path& folder) {
  double microseconds = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> microseconds >> period)) {
    microseconds = number_in(folder / "cpu.cfs_quota_us").value_or(0);
    period = number_in(folder / "cpu.cfs_period_us").value_or(0);
  }
  return microseconds > 0 && period > 0 ? microseconds / period : INFINITY;
}

}  // namespace

int64_t available_host_bytes(const fs::path& root) {
  const auto meminfo = [&](const char* key) {
    const std::optional<int64_t> kibibytes = number_in(root / "proc/meminfo", fmt::format("{}:", key));
    if (!kibibytes) fail("cannot read {} from {}", key, (root / "proc/meminfo").string());
    return *kibibytes * kKibibyte;
  };
  int64_t available = meminfo("MemAvailable");
  constexpr int64_t kNeverOvercommit = 2;
  if (number_in(root / "proc/sys/vm/overcommit_memory") == kNeverOvercommit) {
    available = std::min(available, meminfo("CommitLimit") - meminfo("Committed_AS"));
  }
  for (const fs::path& folder : cgroups_of(root, "memory")) {
    for (const MemoryFiles& files : kMemoryLimits)
      available = std::min(available, room_in_cgroup(folder, files));
  }
  return std::max<int64_t>(available, 0);
}

int64_t reservable_bytes() {
  return std::min(room_under_ulimit(RLIMIT_AS, "VmSize:"), room_under_ulimit(RLIMIT_DATA, "VmData:"));
}

// getrusage() would count the peak of the process that started this one, too.
int64_t peak_resident_bytes() { return number_in("/proc/self/status", "VmHWM:").value_or(0) * kKibibyte; }

double cpu_quota_in_cores(const fs::path& root) {
  double cores = INFINITY;
  for (const fs::path& folder : cgroups_of(root, "cpu")) cores = std::min(cores, quota_of_cgroup(folder));
  return cores;
}

}  // namespace lockstep
