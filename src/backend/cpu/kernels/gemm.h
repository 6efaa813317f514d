#pragma once

#include "backend/cpu/kernels/gemm_float_tile.h"
#include "backend/cpu/kernels/gemm_inputs.h"
#include "backend/cpu/kernels/gemm_integer_tile.h"

// Runs tiles over a panel, and finishes their sums. Tiles, blocks and threads only decide when an output's
// terms are added, so they cannot change a bit of it.
namespace lockstep::cpu::LOCKSTEP_PATH {

// There is a kernel for each height up to this, and for every fourth above it.
inline constexpr int kEveryHeightUpTo = 6;

constexpr int64_t tile_rows_for(int64_t rows) { return rows <= kEveryHeightUpTo ? rows : round_up(rows, 4); }

// Runs the shortest kernel that holds `rows`. Its rows past those are computed from stale inputs and ignored.
template <WeightFormat Format, int Rows = 1>
LOCKSTEP_INLINE void multiply_rows(const TilePass& pass, int64_t rows) {
  if constexpr (Rows < (is_integer(Format) ? kMaxIntegerTileRows : kMaxTileRows)) {
    if (rows > Rows) return multiply_rows<Format, tile_rows_for(Rows + 1)>(pass, rows);
  }
  if constexpr (is_integer(Format)) {
    if constexpr (Format != WeightFormat::Fp4) {
      if (pass.layout->quant.zero_points) return multiply_integer_tile<Format, true, Rows>(pass);
    }
    multiply_integer_tile<Format, false, Rows>(pass);
  } else if constexpr (Format == WeightFormat::Fp8) {
    multiply_fp8_tile<Rows>(pass);
  } else {
    multiply_float_tile<Format, Rows>(pass);
  }
}

LOCKSTEP_INLINE Floats activate(Floats x, Activation activation, float cap) {
  switch (activation) {
    case Activation::SoftCap: return soft_cap(x, cap);
    case Activation::GeluTanh: return gelu_tanh(x);
    case Activation::GeluErf: return gelu_erf(x);
    case Activation::Relu: return larger(Floats{}, x);
    case Activation::ReluSquared: return larger(Floats{}, x) * larger(Floats{}, x);
    default: return silu(x);
  }
}

LOCKSTEP_INLINE Floats apply_gate(Floats gate, Floats up, Activation activation, float cap) {
  if (activation != Activation::ClampedGate)
    return (activation == Activation::SiluGate ? silu(gate) : gelu_tanh(gate)) * up;
  const Floats bounded = smaller(splat(cap), gate);
  return bounded * sigmoid(bounded * kClampedGateSlope) *
         (smaller(splat(cap), larger(splat(-cap), up)) + 1.0F);
}

// Adds the bias to a tile's sums while they are in the first-level cache, activates them and writes them out.
inline void finish_tile(const GemmJob& job, int64_t first_col, Range rows, const float* sums) {
  const LinearArgs& args = job.args;
  const int64_t cols = args.weight.shape.rows - first_col;
  const int64_t stride = args.out.stride;
  Floats bias[2] = {};
  if (args.bias != nullptr) {
    for (int v = 0; v < 2; ++v) bias[v] = load_up_to(args.bias + first_col + v * kLanes, cols - v * kLanes);
  }
  if (is_gate(args.activation)) {
    float* out = floats(args.out, rows.begin) + first_col / 2;
    for (int64_t row = 0; row < rows.size(); ++row) {
      const Floats left = load(sums + row * kPanelWidth) + bias[0];
      const Floats right = load(sums + row * kPanelWidth + kLanes) + bias[1];
      store_up_to(out + row * stride,
                  apply_gate(even_lanes(left, right), odd_lanes(left, right), args.activation, args.cap),
                  cols / 2);
    }
    return;
  }
  const bool soften = job.softplus;
  if (!soften && cols >= kPanelWidth &&
      (args.activation == Activation::None || args.activation_from >= first_col + kPanelWidth)) {
    float* out = floats(args.out, rows.begin) + first_col;
    for (int64_t row = 0; row < rows.size(); ++row, out += stride, sums += kPanelWidth) {
      store(out, load(sums) + bias[0]);
      store(out + kLanes, load(sums + kLanes) + bias[1]);
    }
    return;
  }
  for (int64_t col = 0; col < std::min(cols, kPanelWidth); col += kLanes) {
    float* out = floats(args.out, rows.begin) + first_col + col;
    const auto plain_lanes =
        static_cast<int32_t>(std::clamp(args.activation_from - first_col - col, {}, kLanes));
    const Activation activation = plain_lanes == kLanes ? Activation::None : args.activation;
    for (int64_t row = 0; row < rows.size(); ++row) {
      Floats x = load(sums + row * kPanelWidth + col) + bias[col / kLanes];
      if (soften) x = softplus(x);
      if (activation != Activation::None)
        x = lane_numbers() < plain_lanes ? x : activate(x, activation, args.cap);
      store_up_to(out + row * stride, x, cols - col);
    }
  }
}

// A tile's outputs lie on as many pages as it has rows, which no hardware prefetcher foresees.
LOCKSTEP_INLINE void prefetch_outputs(const LinearArgs& args, int64_t first_col, Range rows) {
  const int64_t columns_per_output = is_gate(args.activation) ? 2 : 1;
  for (int64_t col = 0; col < kPanelWidth; col += columns_per_output * kCacheLine / 4) {
    const float* out = floats(args.out, 0) + ((first_col + col) >> (columns_per_output - 1));
    for (int64_t row = rows.begin; row < rows.end; ++row) prefetch_to_write(out, row * args.out.stride * 4);
  }
}

inline void multiply_panel(const GemmJob& job, int64_t panel, Range tiles, float* sums) {
  const PanelLayout& layout = job.layout;
  const int64_t chunk_bytes = layout.chunk_bytes();
  const std::byte* const headers = job.args.weight.data + panel * layout.panel_bytes();
  TilePass pass{.layout = &layout};
  pass.input_stride = job.tile_rows * staged_chunk_bytes(layout.format, kBf16Dot);
  // The tiles share the fetching of the next block, so that memory is busy for as long as the multipliers
  // are.
  pass.prefetch_lines =
      job.prefetch_bytes > 0 ? ceil_div(layout.panel_bytes(), layout.chunks * kCacheLine * tiles.size()) : 0;
  for (int64_t chunk = 0; chunk < layout.chunks; chunk += job.block_chunks) {
    pass.weights = headers + layout.all_header_bytes() + chunk * chunk_bytes;
    pass.header = headers + chunk / layout.group_chunks * layout.header_bytes();
    pass.left_in_group = layout.group_chunks - chunk % layout.group_chunks;
    pass.chunks = std::min(job.block_chunks, layout.chunks - chunk);
    pass.first = chunk == 0;
    pass.prefetch_from = job.prefetch_bytes + (tiles.size() > 1 ? pass.chunks * chunk_bytes : 0);
    const bool last = chunk + pass.chunks == layout.chunks;
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const Range rows = {tile * job.tile_rows, std::min((tile + 1) * job.tile_rows, job.args.in.rows)};
      pass.inputs = job.staged + (tile * layout.chunks + chunk) * pass.input_stride;
      pass.sums = pass.first && last ? sums : sums + (tile - tiles.begin) * job.tile_rows * kPanelWidth;
      if (last) prefetch_outputs(job.args, panel * kPanelWidth, rows);
      switch (layout.format) {
        case WeightFormat::F32: multiply_rows<WeightFormat::F32>(pass, rows.size()); break;
        case WeightFormat::F16: multiply_rows<WeightFormat::F16>(pass, rows.size()); break;
        case WeightFormat::BF16: multiply_rows<WeightFormat::BF16>(pass, rows.size()); break;
        case WeightFormat::Fp8: multiply_rows<WeightFormat::Fp8>(pass, rows.size()); break;
        case WeightFormat::Int8: multiply_rows<WeightFormat::Int8>(pass, rows.size()); break;
        case WeightFormat::Int4: multiply_rows<WeightFormat::Int4>(pass, rows.size()); break;
        case WeightFormat::Fp4: multiply_rows<WeightFormat::Fp4>(pass, rows.size()); break;
      }
      if (last) finish_tile(job, panel * kPanelWidth, rows, pass.sums);
      pass.prefetch_from += pass.chunks * pass.prefetch_lines * kCacheLine;
    }
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
