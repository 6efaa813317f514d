#pragma once

#include "backend/backend.h"
#include "backend/cpu/gemm.h"

namespace lockstep::cpu {

// Runs the mix_experts op, in memory of its own. A pair is a row with one of its choices. Sorted by expert,
// the pairs are the rows of ordinary GEMMs, all of which the threads share in one round.
class ExpertMixer {
 public:
  static int64_t workspace_bytes(const Kernels& kernels, const DeviceInfo& info, const Workload& workload);

  ExpertMixer(const Kernels& kernels, ThreadPool& pool, DType dtype, const Workload& workload);

  // Leaves args.reduce to the caller.
  void run(const MixExpertsArgs& args);

 private:
  // Sorted pairs of one expert, few enough for a thread to stage.
  struct PairBlock {
    int64_t expert = 0;
    Range pairs;
  };
  struct alignas(128) Staged {
    int64_t block = -1;  // The one whose inputs a thread holds.
  };

  void sort_pairs(const Routing& routing, int64_t rows);
  // `product` has all the sorted pairs as rows, and lacks its weights. Its inputs lie at `in_rows`, if given.
  void multiply(const ExpertMatrices& weights, const LinearArgs& product, const int32_t* in_rows);
  void add_up(const MixExpertsArgs& args, const Matrix& results);

  const Kernels& kernels_;
  ThreadPool& pool_;
  DType dtype_;
  Buffer pair_values_;
  ThreadScratch inputs_;
  ThreadScratch sums_;
  std::vector<Staged> staged_;
  std::vector<int32_t> next_places_;  // By expert.
  std::vector<int32_t> places_;       // [rows, chosen]: where each pair is among the sorted ones.
  std::vector<int32_t> sorted_rows_;  // The row of each of those.
  std::vector<PairBlock> blocks_;
};

}  // namespace lockstep::cpu
