#include "engine/runtime/device.h"

#include <algorithm>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda_loader.h"
#include "core/error.h"
#include "core/log.h"
#include "parallel/cores.h"

namespace lockstep {

std::unique_ptr<Backend> open_device(World& world, const RunOptions& options, DType native_dtype) {
  const CoreShare cores = share_cores(world);
  BackendOptions wanted{.dtype = options.dtype,
                        .native_dtype = native_dtype,
                        .kv_type = options.kv_type,
                        .local_rank = world.local_rank(),
                        .threads = options.threads > 0 ? static_cast<int>(options.threads) : cores.threads,
                        .deterministic = options.deterministic};
  world.set_has_own_cores(wanted.threads <= cores.own_cores);

  std::unique_ptr<Backend> backend;
  std::string why = options.device == Device::Cpu ? ", as asked" : "";
  if (options.device != Device::Cpu) {
    std::string obstacle;  // If any rank has one, all take the CPU.
    try {
      if (options.device == Device::Auto && !may_have_gpu()) fail("this machine has no NVIDIA GPU");
      backend = make_cuda_backend(wanted);
    } catch (const Error& error) {
      if (options.device == Device::Cuda) throw;
      obstacle = error.what();
    }
    const std::vector<std::string> obstacles = world.all().all_gather(obstacle);
    const auto first = std::ranges::find_if_not(obstacles, &std::string::empty);
    if (first != obstacles.end()) {
      backend.reset();
      why = first == obstacles.begin()
                ? fmt::format(", because no GPU can be used: {}", *first)
                : fmt::format(", because rank {} can use no GPU: {}", first - obstacles.begin(), *first);
    }
  }
  if (!backend) backend = make_cpu_backend(wanted);

  const std::vector<std::string> dtypes = world.all().all_gather(name_of(backend->info().dtype));
  if (const auto other = std::ranges::adjacent_find(dtypes, std::not_equal_to()); other != dtypes.end()) {
    fail("the ranks' devices prefer different dtypes, {} and {}. Choose one with --dtype", other[0],
         other[1]);
  }
  log::info("running in {} on {} x {}{}", dtypes[0], world.size(), backend->info().description, why);
  if (backend->info().host_threads > 0 && cores.idle_cores > 0) {
    log::warn(
        "mpirun has bound the ranks so that {} core(s) of this host stay idle. To use them: mpirun --bind-to "
        "none",
        cores.idle_cores);
  }
  return backend;
}

}  // namespace lockstep
