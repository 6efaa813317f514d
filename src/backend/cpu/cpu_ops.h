#pragma once

#include "backend/backend.h"
#include "backend/cpu/expert_mixer.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/router.h"

namespace lockstep::cpu {

// Cuts ops into tasks for the kernels. Every call has finished its work when it returns.
class CpuOps final : public Ops {
 public:
  static int64_t workspace_bytes(const Kernels& kernels, const DeviceInfo& info, const Workload& workload);

  // `group` is null for a rank on its own.
  CpuOps(const Kernels& kernels, const DeviceInfo& info, const Workload& workload, ThreadPool& pool,
         Group* group, GemmTable& table);

  void begin_step() { gemm_.begin_step(); }

  void embed(const Step& step, const EmbedArgs& args) override;
  void linear(const LinearArgs& args) override;
  void add_norm(const Step& step, const AddNormArgs& args) override;
  void attention(const Step& step, const AttentionArgs& args) override;
  void causal_conv(const Step& step, const ConvArgs& args) override;
  void selective_scan(const Step& step, const SelectiveScanArgs& args) override;
  void ssd_scan(const Step& step, const SsdScanArgs& args) override;
  void delta_scan(const Step& step, const DeltaScanArgs& args) override;
  void group_norm(const GroupNormArgs& args) override;
  void gate(const GateArgs& args) override;
  void route(const RouteArgs& args) override;
  void mix_experts(const MixExpertsArgs& args) override;
  void gather_rows(const Step& step, const GatherArgs& args) override;

 private:
  void multiply(const LinearArgs& args, bool softplus);
  void sum_over_ranks(const Matrix& matrix);

  const Kernels& kernels_;
  DType dtype_;
  DType cache_type_;
  ThreadPool& pool_;
  Group* group_;
  GemmTable& table_;
  Gemm gemm_;
  Router router_;
  ExpertMixer mixer_;
  ThreadScratch scratch_;
};

}  // namespace lockstep::cpu
