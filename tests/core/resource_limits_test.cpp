// On made-up /proc and /sys trees, with the files that the kernel's cgroup documentation describes.
#include "core/resource_limits.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <fstream>

namespace lockstep {
namespace {

class ResourceLimits : public testing::Test {
 protected:
  void SetUp() override {
    write("proc/meminfo",
          "MemFree: 10 kB\nMemAvailable:   8000 kB\nCommitLimit: 5000 kB\nCommitted_AS: 2000 kB\n");
  }
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }

  void write_version1_quota(const std::string& group, const std::string& microseconds) {
    write("sys/fs/cgroup/cpu/" + group + "/cpu.cfs_quota_us", microseconds + "\n");
    write("sys/fs/cgroup/cpu/" + group + "/cpu.cfs_period_us", "50000\n");
  }

  const std::filesystem::path root = testing::TempDir() + "lockstep-limits-" + std::to_string(getpid());
};

TEST_F(ResourceLimits, MemoryIsTheHostsWithoutALimit) {
  write("proc/self/cgroup", "0::/job\n");
  write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(available_host_bytes(root), 8000 * 1024);
}

TEST_F(ResourceLimits, MemoryHeedsAnAncestorsLimitAndCountsFileCacheAsFree) {
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "900000\n");
  write("sys/fs/cgroup/job/memory.max", "500000\n");
  write("sys/fs/cgroup/job/memory.current", "300000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 5\ninactive_file 40000\nactive_file 2000\n");
  EXPECT_EQ(available_host_bytes(root), 242000);
}

TEST_F(ResourceLimits, MemoryHeedsAVersion1LimitInAContainerThatSeesOnlyItsOwnGroup) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "700000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "100000\n");
  EXPECT_EQ(available_host_bytes(root), 600000);
}

TEST_F(ResourceLimits, MemoryHighBindsWhereItIsBelowMemoryMax) {
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "900000\n");
  write("sys/fs/cgroup/job/step/memory.high", "max\n");
  EXPECT_EQ(available_host_bytes(root), 900000);
  write("sys/fs/cgroup/job/memory.high", "500000\n");
  write("sys/fs/cgroup/job/memory.current", "100000\n");
  EXPECT_EQ(available_host_bytes(root), 400000);
}

TEST_F(ResourceLimits, MemoryIsFoundInAVersion1TreeThatHasSeveralControllers) {
  write("proc/self/cgroup", "4:blkio,memory:/job\n");
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "700000\n");
  EXPECT_EQ(available_host_bytes(root), 700000);
}

TEST_F(ResourceLimits, TheCommitLimitBindsOnlyUnderStrictOvercommit) {
  write("proc/sys/vm/overcommit_memory", "0\n");
  EXPECT_EQ(available_host_bytes(root), 8000 * 1024);
  write("proc/sys/vm/overcommit_memory", "2\n");
  EXPECT_EQ(available_host_bytes(root), 3000 * 1024);
}

TEST_F(ResourceLimits, TheTightestOfNestedCpuQuotasBinds) {
  write("proc/self/cgroup", "0::/slice/job/step\n");
  write("sys/fs/cgroup/slice/job/step/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/slice/other/cpu.max", "10000 100000\n");
  EXPECT_EQ(cpu_quota_in_cores(root), INFINITY);
  write("sys/fs/cgroup/slice/cpu.max", "800000 100000\n");
  write("sys/fs/cgroup/slice/job/cpu.max", "125000 50000\n");
  EXPECT_EQ(cpu_quota_in_cores(root), 2.5);
  write("sys/fs/cgroup/cpu.max", "200000 100000\n");
  EXPECT_EQ(cpu_quota_in_cores(root), 2);
}

TEST_F(ResourceLimits, AVersion1CpuQuotaBinds) {
  write("proc/self/cgroup", "6:cpuset:/other\n5:cpu,cpuacct:/job/step\n0::/\n");
  write_version1_quota("other", "5000");
  write_version1_quota("job/step", "-1");
  EXPECT_EQ(cpu_quota_in_cores(root), INFINITY);
  write_version1_quota("job", "150000");
  EXPECT_EQ(cpu_quota_in_cores(root), 3);
}

TEST_F(ResourceLimits, AGroupIsFoundBelowAContainersOwn) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/docker/1f/worker\n");
  write_version1_quota(".", "200000");
  EXPECT_EQ(cpu_quota_in_cores(root), 4);
  write_version1_quota("worker", "100000");
  EXPECT_EQ(cpu_quota_in_cores(root), 2);
}

}  // namespace
}  // namespace lockstep
