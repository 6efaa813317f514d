#pragma once

#include "backend/backend.h"
#include "backend/cpu/host_memory.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"

namespace lockstep::cpu {

// Runs the route op, in memory of its own.
class Router {
 public:
  static int64_t workspace_bytes(const Workload& workload);

  Router(const Kernels& kernels, ThreadPool& pool, const Workload& workload);

  void run(const RouteArgs& args);

 private:
  const Kernels& kernels_;
  ThreadPool& pool_;
  Buffer logits_;  // [rows, experts + 1]
};

}  // namespace lockstep::cpu
