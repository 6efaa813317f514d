#include "backend/cuda/packing.h"

namespace lockstep::cuda {

void pack_rows(Context& context, const Weights& matrix, const HostRows& rows) {
  const Weights part = matrix.row_range(rows.first_row, rows.rows);
  cudaStream_t stream = context.stream();
  const bool quantized = rows.scales != nullptr;
  const int64_t host_row_bytes = quantized ? part.row_bytes : part.cols * size_of(part.dtype);
  if (part.padded_rows != part.rows || part.padded_cols != part.cols) {
    fill_async(part.values, 0, part.padded_rows * part.row_bytes, stream);
    fill_async(part.scales, 0, part.padded_rows * part.row_scale_bytes(), stream);
    fill_async(part.zeros, 0, part.padded_rows * part.row_zero_bytes(), stream);
  }

  Buffer unrounded;
  if (part.format == kFp8ByRow && !quantized) {
    unrounded = device_memory(rows.rows * host_row_bytes);
    copy_async(unrounded.get(), rows.values, rows.rows * host_row_bytes, cudaMemcpyHostToDevice, stream);
    quantize_fp8_rows(context.queue(), {unrounded.get(), part.dtype, part.rows, part.cols, part.cols},
                      {part.values, part.row_bytes, reinterpret_cast<float*>(part.scales)});
  } else if (host_row_bytes == part.row_bytes) {
    copy_async(part.values, rows.values, rows.rows * host_row_bytes, cudaMemcpyHostToDevice, stream);
  } else {
    check(cudaMemcpy2DAsync(part.values, part.row_bytes, rows.values, host_row_bytes, host_row_bytes,
                            rows.rows, cudaMemcpyHostToDevice, stream),
          "copy weights to the GPU");
  }
  if (quantized)
    copy_async(part.scales, rows.scales, rows.rows * part.row_scale_bytes(), cudaMemcpyHostToDevice, stream);
  if (part.format.zero_points)
    copy_async(part.zeros, rows.zeros, rows.rows * part.row_zero_bytes(), cudaMemcpyHostToDevice, stream);
  context.synchronize();
}

}  // namespace lockstep::cuda
