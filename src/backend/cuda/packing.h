#pragma once

#include "backend/cuda/context.h"
#include "backend/cuda/kernels/weights.h"

namespace lockstep::cuda {

// DeviceMemory::pack(): copies rows to the device with their padding, and rounds them there if the matrix is
// FP8.
void pack_rows(Context& context, const Weights& matrix, const HostRows& rows);

}  // namespace lockstep::cuda
