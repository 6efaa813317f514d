#pragma once

#include "backend/step.h"
#include "engine/job_size.h"
#include "parallel/layout.h"

namespace lockstep {

// The GPUs to plan for, which need not be present. The default rates are others' figures for H100s.
struct Cluster {
  int64_t gpus = 0;
  int64_t bytes_each = 0;
  int64_t gpus_per_host = 8;
  double gigabytes_per_s = 3000;
  double teraflops = 798;
  double link_gigabytes_per_s = 360;  // Between the GPUs of a host.
};

// The share of a GPU's rates that a job is assumed to reach.
inline constexpr double kAssumedEfficiency = 0.7;

// Summed over some attention layers.
struct AttentionCosts {
  double flops_per_pair = 0;
  double bytes_per_token = 0;
};

// One layer's experts, of which a step reads only those that its rows choose.
struct MixtureCosts {
  double bytes = 0;         // Of them all.
  double chosen_share = 0;  // By one row.
};

// What one rank of a pipeline stage does.
struct StageCosts {
  int64_t layers = 0;
  int64_t sums = 0;         // All-reduces in a step.
  double weight_bytes = 0;  // Of its layers' matrices, apart from experts.
  std::vector<MixtureCosts> mixtures;
  double flops_per_token = 0;
  double head_bytes = 0;
  double head_flops_per_token = 0;
  AttentionCosts full;
  AttentionCosts windowed;
  double state_bytes_per_sequence = 0;

  double weight_bytes_read(double rows) const;  // In a step, if all experts are equally likely.
};

struct LayoutCosts {
  LayoutSizes sizes;
  std::vector<StageCosts> stages;
  double residual_bytes_per_token = 0;
  StepLimits limits;
  int64_t cache_tokens = 0;  // Of a replica; 0 for a model without attention.
  int64_t window = 0;
  int64_t window_tokens = 0;  // Likewise, in the layers with that window.
};

// A model of the engine, and no measurement: docs/clusters.md gives the method.
double estimate_seconds(const JobSize& job, const LayoutCosts& layout, const Cluster& cluster);

}  // namespace lockstep
