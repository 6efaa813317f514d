#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/host_memory.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"

namespace lockstep::cpu {

// Turns logits into tokens. Most requests need only each rank's winner and its share of the softmax's sum.
// Those with filters or alternatives need the whole row, which the ranks then gather.
class CpuSampler final : public Sampler {
 public:
  // `group` is null for a rank on its own.
  CpuSampler(const Kernels& kernels, ThreadPool& pool, Group* group, const Workload& workload);

  static int64_t workspace_bytes(int threads, int ranks, const Workload& workload);

  void sample(const Matrix& logits, const SampleBatch& batch) override;
  void collect(SampleResults& results) override;
  // What sampled_token(index) stands for.
  int32_t latest_token(int32_t index) const;

 private:
  // Some of a row's logits: values[0] belongs to tokens.begin.
  struct Slice {
    const float* values;
    Range tokens;
  };

  // What a request comes to within one slice.
  struct Verdict {
    LogitSummary summary;
    int32_t token = kAllBanned;
    float key = 0;  // The slice with the largest wins.
    float logit = 0;
  };

  Verdict judge(const SampleRequest& request, std::span<const LogitEdit> edits, const Slice& slice,
                int thread, Candidate* alternatives) const;
  Draw greedy(const float* values, Range tokens) const;
  Draw draw(const SampleRequest& request, float* values, Range tokens, int32_t* order) const;
  void find_best(const float* values, int64_t count, int64_t wanted, int32_t* order) const;
  static Candidate combine(const SampleRequest& request, const Verdict* verdicts, int64_t count,
                           int64_t stride);

  void sample_by_slices(const Matrix& logits, const SampleBatch& batch, SampleResults& results);
  void sample_by_gathering(const Matrix& logits, const SampleBatch& batch, SampleResults& results);
  void sample_from_row(const float* row, const SampleBatch& batch, int64_t index, int thread,
                       SampleResults& results) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  Group* group_;
  int64_t vocab_;
  ThreadScratch scratch_;  // A row of values, then a row of token ids.
  std::vector<int64_t> first_alternatives_;
  std::vector<Verdict> verdicts_;  // This rank's, then every rank's.
  Buffer gathered_;
  std::array<SampleResults, 2> results_;  // Call n of sample() fills results_[n % 2].
  int64_t started_ = 0;
  int64_t collected_ = 0;
};

}  // namespace lockstep::cpu
