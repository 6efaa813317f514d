#pragma once

#include <functional>
#include <memory>
#include <string>

#include "backend/ops.h"

namespace lockstep {

enum class Memory {
  Weights,
  Scratch,
  Collective,  // Summed over ranks. Every rank makes these allocations in the same order and sizes.
  Cache,       // Large and filled gradually; the CPU commits it only as it is touched.
};

// Owns device memory: 256-byte aligned, with arbitrary contents. It must not outlive its back end.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Consecutive rows of a weight matrix in host memory. Quantized ones are as in PackedLevels. Without
// `scales`, `values` holds the back end's dtype, which for kFp8ByRow it rounds: see
// Capabilities::rounds_to_fp8.
struct HostRows {
  int64_t first_row = 0;  // A multiple of kPackRows, as is `rows` unless they end the matrix.
  int64_t rows = 0;
  const void* values = nullptr;
  const void* scales = nullptr;
  const int8_t* zeros = nullptr;

  // `skipped` counts the rows of `packed` before these.
  static HostRows of(Range rows, const PackedLevels& packed, const MatrixShape& shape, int64_t skipped = 0) {
    const QuantFormat& format = shape.format;
    const int64_t groups = skipped * format.groups(shape.cols);
    return {rows.begin, rows.size(), &packed.values[skipped * format.value_bytes(shape.cols)],
            &packed.scales[groups * size_of(format.scale_type)],
            format.zero_points ? &packed.zeros[groups] : nullptr};
  }
};
inline constexpr int64_t kPackRows = 256;

// A back end's memory, and the forms in which it keeps weights and keys there.
class DeviceMemory {
 public:
  virtual ~DeviceMemory() = default;

  // Equal on ranks that draw on one pool of memory, and on no others: a GPU's UUID, or the host's name.
  virtual std::string pool() const = 0;
  virtual int64_t free_bytes() const = 0;  // Of that pool.

  // These take no memory and talk to no rank, so a plan can ask about layouts other than this run's.
  virtual int64_t packed_bytes(const MatrixShape& shape) const = 0;
  // One layer's keys and values for kPageTokens tokens; a multiple of 256.
  virtual int64_t page_bytes(int64_t kv_heads, int64_t head_dim) const = 0;

  virtual Buffer allocate(int64_t bytes, Memory use) = 0;
  // Host memory may be reused as soon as these return; download() waits for all earlier work.
  virtual void upload(void* device, const void* host, int64_t bytes) = 0;
  virtual void download(void* host, const void* device, int64_t bytes) = 0;
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  virtual void pack(const PackedMatrix& matrix, const HostRows& rows) = 0;
  // For benchmarks: weights spread evenly over about [-bound, bound].
  virtual void fill_random(const PackedMatrix& matrix, uint64_t seed, float bound) = 0;
};

}  // namespace lockstep
