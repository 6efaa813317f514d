#pragma once

#include "engine/run_options.h"
#include "measure/job_estimate.h"

namespace lockstep {

// A table of the layouts in which the model fits the cluster, with a roofline estimate for each. Given a job,
// it also estimates how long each would take, and recommends one.
std::string advise_layouts(const ModelSource& source, const RunOptions& options, const Cluster& cluster,
                           const std::optional<JobSize>& job);

}  // namespace lockstep
