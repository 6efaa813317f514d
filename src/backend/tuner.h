#pragma once

#include <vector>

#include "backend/gemm_table.h"

namespace lockstep {

struct Ceilings {
  double read_bytes_per_s = 0;
  double matmul_flops = 0;        // In the back end's dtype.
  double integer_matmul_ops = 0;  // With integer weights. 0 if the back end widens those to its dtype.
};

// Times a back end. It takes memory of its own, and needs neither Backend::join() nor prepare().
class Tuner {
 public:
  virtual ~Tuner() = default;

  // What a timing is valid for: the hardware and library versions. Has no white space.
  virtual std::string identity() const = 0;
  // Times each candidate whose result is right; the first is what runs without a profile.
  virtual std::vector<GemmTiming> time_gemm(const GemmKey& key) = 0;
  virtual Ceilings measure_ceilings() = 0;

  // The candidates that the back end's ops are to use. Fill it before the first step.
  GemmTable& gemm_table() { return gemm_table_; }

 private:
  GemmTable gemm_table_;
};

}  // namespace lockstep
