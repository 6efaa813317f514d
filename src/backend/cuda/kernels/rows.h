#pragma once

#include "backend/cuda/kernels/weights.h"

// Kernels that pass over rows once: norms, gates, copies and sums.
namespace lockstep::cuda {

// In Step::row_runs, for a row that only pads the step. Runs that pad it have length 0.
inline constexpr int32_t kPaddingRow = -1;

// Unless it is empty, `fp8_copy` gets the result too.
void add_norm_rows(const Queue& queue, const Step& step, const AddNormArgs& args, const Fp8Rows& fp8_copy);

// Where groups span ranks, the sums over ranks come between a Measure pass and an Apply pass.
enum class GroupNormPass { Both, Measure, Apply };
void group_norm_rows(const Queue& queue, const GroupNormArgs& args, GroupNormPass pass);

void gate_rows(const Queue& queue, const GateArgs& args);

// to[i] = from[rows[i]], or from[i] if `rows` is null. Columns that only `to` has become zero.
void copy_rows(const Queue& queue, const Matrix& from, const int32_t* rows, const Matrix& to);

// Column j of `to` becomes column columns[j] of `from`, times scales[j] unless that is null. It becomes zero
// where columns[j] is -1. to.cols is a multiple of 8.
void gather_columns(const Queue& queue, const Matrix& from, const int32_t* columns, const float* scales,
                    const Matrix& to);

// The one row of `to` becomes the sum of the rows of `parts`, added in order in fp32.
void sum_rows(const Queue& queue, const Matrix& parts, const Matrix& to);

// Reads `bytes`, a multiple of 16, as fast as the device can. `sink` is a word that may be written.
void read_through(const Queue& queue, const std::byte* data, int64_t bytes, uint32_t* sink);

// How the current device would run this build's kernels; an error if it has none that fit.
cudaError_t kernel_attributes(cudaFuncAttributes& attributes);

}  // namespace lockstep::cuda
