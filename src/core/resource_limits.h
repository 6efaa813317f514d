#pragma once

#include <cstdint>
#include <filesystem>

// What Linux lets this process use, and what it has used. `root` is where proc/ and sys/ are found.
namespace lockstep {

// The memory that the processes of this host or container can still take between them: the host's available
// memory, or less under a cgroup's limit or strict overcommit.
int64_t available_host_bytes(const std::filesystem::path& root = "/");

// The memory that this process alone can still reserve under `ulimit -v` and `ulimit -d`, which count pages
// that are never touched too. INT64_MAX without such a limit.
int64_t reservable_bytes();

int64_t peak_resident_bytes();

// The tightest CPU quota of this process's cgroup and its ancestors. Infinite without one.
double cpu_quota_in_cores(const std::filesystem::path& root = "/");

}  // namespace lockstep
