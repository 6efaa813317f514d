#include "parallel/cores.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <fstream>

#include "core/error.h"
#include "core/resource_limits.h"

namespace lockstep {
namespace {

using Cores = std::bitset<CPU_SETSIZE>;

// A core is named by its first hardware thread. Empty if the process cannot be asked.
Cores cores_of(pid_t process) {
  Cores cores;
  cpu_set_t allowed;
  if (sched_getaffinity(process, sizeof(allowed), &allowed) != 0) return cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::ifstream siblings(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    int first = 0;
    cores.set(siblings >> first ? first : cpu);
  }
  return cores;
}

}  // namespace

CoreShare share_cores(World& world) {
  const Cores mine = cores_of(0);
  std::vector<Cores> everyones(world.size());
  world.all().all_gather(&mine, everyones.data(), sizeof(Cores));

  const std::vector<int>& hosts = world.all().hosts();
  std::vector<Cores> neighbours;
  Cores used;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (hosts[rank] == hosts[world.rank()]) used |= neighbours.emplace_back(everyones[rank]);
  }
  double share = 0;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (mine[core]) share += 1.0 / std::ranges::count_if(neighbours, [&](const Cores& c) { return c[core]; });
  }
  share = std::min(share, cpu_quota_in_cores() / neighbours.size());
  const auto own_cores = static_cast<int>(share + 1e-6);
  return {.threads = std::max(1, own_cores),
          .own_cores = own_cores,
          .idle_cores = world.under_launcher() ? static_cast<int>((cores_of(getppid()) & ~used).count()) : 0};
}

}  // namespace lockstep
