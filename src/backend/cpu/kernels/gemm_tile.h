#pragma once

#include "backend/cpu/kernels/math.h"

// What all of a GEMM's tiles have in common. A tile is a few rows of inputs times a panel. Each lane of an
// accumulator is one output, summed over its inputs in order.
namespace lockstep::cpu::LOCKSTEP_PATH {

inline constexpr int64_t kPanelWidth = 2 * kLanes;
inline constexpr int64_t kVectorBytes = sizeof(Floats);

// One tile's pass over one block of a panel.
struct TilePass {
  const std::byte* weights;
  const std::byte* inputs;
  int64_t input_stride;  // From chunk to chunk.
  int64_t chunks;
  float* sums;
  bool first;              // The sums count as zero.
  int64_t prefetch_from;   // Bytes past `weights`.
  int64_t prefetch_lines;  // For each chunk.
  const PanelLayout* layout;
  const std::byte* header;  // Of the first chunk's group.
  int64_t left_in_group;    // That group's chunks, from the first on.
};

template <int Rows>
LOCKSTEP_INLINE void load_sums(const float* from, Floats (&sums)[Rows][2]) {
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    sums[row][0] = load(from + row * kPanelWidth);
    sums[row][1] = load(from + row * kPanelWidth + kLanes);
  }
}

template <int Rows>
LOCKSTEP_INLINE void store_sums(float* to, const Floats (&sums)[Rows][2]) {
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    store(to + row * kPanelWidth, sums[row][0]);
    store(to + row * kPanelWidth + kLanes, sums[row][1]);
  }
}

// Steps through a pass chunk by chunk, and fetches the weights of a later one meanwhile. It holds copies,
// which stores to the sums cannot alias.
template <WeightFormat Format>
class ChunkCursor {
 public:
  LOCKSTEP_INLINE explicit ChunkCursor(const TilePass& pass)
      : pass_(pass),
        wanted_(pass.weights + pass.prefetch_from),
        header_bytes_(pass.layout->header_bytes()),
        group_chunks_(pass.layout->group_chunks) {}

  LOCKSTEP_INLINE bool done() const { return pass_.chunks == 0; }
  LOCKSTEP_INLINE const std::byte* weights() const { return pass_.weights; }
  LOCKSTEP_INLINE const std::byte* inputs() const { return pass_.inputs; }
  LOCKSTEP_INLINE const std::byte* header() const { return pass_.header; }

  LOCKSTEP_INLINE void fetch_ahead() {
    for (int64_t line = 0; line < pass_.prefetch_lines; ++line, wanted_ += kCacheLine)
      prefetch_to_second_level(wanted_, 0);
  }

  LOCKSTEP_INLINE void next() {
    --pass_.chunks;
    pass_.weights += kPanelWidth * chunk_bytes_per_output(Format);
    pass_.inputs += pass_.input_stride;
    if (has_scales(Format) && --pass_.left_in_group == 0) {
      pass_.header += header_bytes_;
      pass_.left_in_group = group_chunks_;
    }
  }

 private:
  TilePass pass_;
  const std::byte* wanted_;
  int64_t header_bytes_;
  int64_t group_chunks_;
};

// Keeps the compiler from holding in registers what is meant to stay in memory, and spilling other sums.
LOCKSTEP_INLINE void forget_memory() { asm volatile("" : : : "memory"); }

// The scales of a header's outputs `vector` * kLanes and on.
LOCKSTEP_INLINE Floats widen_scales(DType type, const std::byte* header, int vector) {
  if (type == DType::F16) return widen_f16(load<Halves>(header + vector * sizeof(Halves)));
  if (type == DType::BF16) return widen_bf16(load<Halves>(header + vector * sizeof(Halves)));
  return load(header + vector * kVectorBytes);
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
