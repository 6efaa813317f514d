#pragma once

#include "compat/gptj_sizes.h"
#include "engine/runtime/profile.h"
#include "engine/runtime/session.h"

// gemm_config.in, which gpt_gemm writes and gptj_example finds in the working folder. Its content is one of
// Lockstep's tuning profiles.
namespace lockstep {

// gpt_gemm's arguments.
struct GemmSizes {
  int64_t batch = 0;
  int64_t beam_width = 0;
  int64_t prompt_tokens = 0;
  GptjSizes model;
  DType dtype = DType::F32;
  int64_t tensor_ranks = 1;
};

// FasterTransformer's number for each type is its index here.
inline constexpr DType kDataTypes[] = {DType::F32, DType::F16, DType::BF16};

// Times the GEMMs of one rank of such a run, on the device and threads of `options`.
void write_gemm_config(World& world, const GemmSizes& sizes, RunOptions options, bool append);

// The file as a run finds it. One that is unreadable, or FasterTransformer's own, is reported and not used.
class FoundGemmConfig {
 public:
  explicit FoundGemmConfig(World& world);  // Collective.

  // For RunOptions::gemm_profile; empty if there is nothing to use.
  const std::string& path() const { return path_; }
  // If the file is there but does not cover the run, says so and prints the gpt_gemm command that would.
  void advise(Session& session, const GemmSizes& run) const;

 private:
  bool exists_ = false;  // This and the profile are known to rank 0 only.
  Profile profile_;
  std::string path_;
};

}  // namespace lockstep
