#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"
#include "backend/memory.h"

// Moving weights into and out of panels.
namespace lockstep::cpu {

PanelLayout panel_layout(const Kernels& kernels, DType dtype, const MatrixShape& shape);

void pack_rows(ThreadPool& pool, const PanelLayout& layout, const PackedMatrix& matrix, const HostRows& rows);

void unpack_row(const PanelLayout& layout, const PackedMatrix& matrix, int64_t row, float* out);

// The padding is filled too: it only ever meets inputs of zero, or makes outputs that are dropped.
void fill_panels(ThreadPool& pool, const PanelLayout& layout, std::byte* data, uint64_t seed, float bound);

}  // namespace lockstep::cpu
