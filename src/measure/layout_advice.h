#pragma once

#include "engine/run_options.h"

namespace lockstep {

// The GPUs to plan for, which need not be present. The default rates are others' measurements of an H100.
struct Cluster {
  int64_t gpus = 0;
  int64_t bytes_each = 0;
  double gigabytes_per_s = 3000;
  double teraflops = 798;
};

// A table of the layouts in which the model fits the cluster, with a roofline estimate for each.
std::string advise_layouts(const ModelSource& source, const RunOptions& options, const Cluster& cluster);

}  // namespace lockstep
