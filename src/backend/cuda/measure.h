#pragma once

#include "backend/cuda/context.h"

// Tuner::time_gemm() and Tuner::measure_ceilings().
namespace lockstep::cuda {

std::vector<GemmTiming> time_gemm_methods(Context& context, DType dtype, const GemmKey& key);
Ceilings measure_gpu_ceilings(Context& context, DType dtype);

}  // namespace lockstep::cuda
