#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"
#include "backend/tuner.h"

namespace lockstep::cpu {

// As Tuner::time_gemm() and Tuner::measure_ceilings().
std::vector<GemmTiming> time_gemm_plans(const Kernels& kernels, ThreadPool& pool, DType dtype,
                                        const GemmKey& key);
Ceilings measure_ceilings(const Kernels& kernels, ThreadPool& pool, DType dtype);

}  // namespace lockstep::cpu
