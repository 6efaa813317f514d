#include "measure/job_estimate.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

constexpr double kLaunchSecondsPerLayer = 25e-6;
constexpr double kSumSeconds = 20e-6;  // A small all-reduce within a host, and then across hosts.
constexpr double kSumSecondsAcrossHosts = 60e-6;
constexpr double kNetworkBytesPerSecond = 40e9;
// A pipeline passes each step through the host's memory, and does not plan the next one meanwhile.
constexpr double kHandOverSeconds = 1e-3;
constexpr double kHandOverBytesPerSecond = 8e9;
constexpr double kPipelineBusyShare = 0.8;  // Micro-batches are uneven, so stages wait for one another.
// A scan takes about 8 operations for each fp32 value of the state, on cores with 1/16 of the matmul rate.
constexpr double kScanFlopsPerStateByte = 8.0 / 4 * 16;

bool keeps_all_tokens(const StageCosts& stage) { return stage.full.bytes_per_token > 0; }

// The steps that one replica takes. In a pipeline these are micro-batches.
double count_steps(const JobSize& job, const LayoutCosts& layout) {
  const double replicas = layout.sizes.replicas;
  const double stages = layout.sizes.stages;
  double batch = std::min<double>(layout.limits.runs, job.sequences / replicas);
  if (layout.cache_tokens > 0 && job.output_tokens > 0) {
    const double own_tokens = job.own_decode_pairs / job.output_tokens;  // Of a running sequence, on average.
    if (std::ranges::any_of(layout.stages, keeps_all_tokens))
      batch = std::min(batch, layout.cache_tokens / own_tokens);
    if (layout.window > 0)
      batch = std::min(batch, layout.window_tokens / std::min<double>(own_tokens, layout.window));
  }
  batch = std::max(batch / stages, 1.0);
  return std::max({job.output_tokens / replicas / batch, job.sequences / replicas / batch,
                   (job.prefill_tokens + job.output_tokens) / replicas / layout.limits.rows,
                   (job.scored_tokens + job.output_tokens) / replicas / layout.limits.outputs,
                   job.longest_output * stages});
}

// For one all-reduce of `bytes`, around a ring.
double sum_seconds(double bytes, int64_t ranks, const Cluster& cluster) {
  if (ranks == 1) return 0;
  const bool within_host = cluster.gpus_per_host % ranks == 0 || cluster.gpus <= cluster.gpus_per_host;
  const double rate = within_host ? cluster.link_gigabytes_per_s * 1e9 : kNetworkBytesPerSecond;
  return (within_host ? kSumSeconds : kSumSecondsAcrossHosts) + 2 * bytes * (ranks - 1) / ranks / rate;
}

}  // namespace

double StageCosts::weight_bytes_read(double rows) const {
  double bytes = weight_bytes;
  for (const MixtureCosts& mixture : mixtures)
    bytes += mixture.bytes * (1 - std::pow(1 - mixture.chosen_share, rows));
  return bytes;
}

double estimate_seconds(const JobSize& job, const LayoutCosts& layout, const Cluster& cluster) {
  const double bandwidth = kAssumedEfficiency * cluster.gigabytes_per_s * 1e9;
  const double flops = kAssumedEfficiency * cluster.teraflops * 1e12;
  const double replicas = layout.sizes.replicas;
  const double steps = count_steps(job, layout);
  const double rows = (job.prefill_tokens + job.output_tokens) / replicas / steps;
  const double logit_rows = (job.scored_tokens + job.output_tokens) / replicas / steps;
  const double residual_bytes = rows * layout.residual_bytes_per_token;
  const double hand_over =
      layout.sizes.stages > 1 ? kHandOverSeconds + residual_bytes / kHandOverBytesPerSecond : 0;
  const double window_decode_pairs = std::min(job.decode_pairs, 1.0 * job.output_tokens * layout.window);
  const double window_prefill_pairs = std::min(job.prefill_pairs, 1.0 * job.prefill_tokens * layout.window);
  double slowest = 0;  // The stages work at once, so that one sets the pace.
  for (const StageCosts& stage : layout.stages) {
    const double step =
        std::max(stage.weight_bytes_read(rows) / bandwidth, rows * stage.flops_per_token / flops) +
        std::max(stage.head_bytes / bandwidth, logit_rows * stage.head_flops_per_token / flops) +
        stage.layers * kLaunchSecondsPerLayer +
        stage.sums * sum_seconds(residual_bytes, layout.sizes.tensor, cluster) + hand_over;
    const double cache_bytes = job.decode_pairs * stage.full.bytes_per_token +
                               window_decode_pairs * stage.windowed.bytes_per_token +
                               2 * job.output_tokens * stage.state_bytes_per_sequence;
    const double prefill_flops = job.prefill_pairs * stage.full.flops_per_pair +
                                 window_prefill_pairs * stage.windowed.flops_per_pair +
                                 job.prefill_tokens * stage.state_bytes_per_sequence * kScanFlopsPerStateByte;
    const double mixing = cache_bytes / bandwidth + prefill_flops / flops;
    slowest = std::max(slowest, steps * step + mixing / replicas);
  }
  return layout.sizes.stages > 1 ? slowest / kPipelineBusyShare : slowest;
}

}  // namespace lockstep
