#pragma once

#include "engine/run_options.h"

namespace lockstep {

// GPUs that need not be here. The default rates are an H100's, as others have measured them.
struct Cluster {
  int64_t gpus = 0;
  int64_t bytes_each = 0;
  double gigabytes_per_s = 3000;
  double teraflops = 798;
};

// A table of the layouts in which the model fits the cluster, with a roofline estimate for each.
std::string advise_layouts(const ModelSource& source, const RunOptions& options, const Cluster& cluster);

}  // namespace lockstep
