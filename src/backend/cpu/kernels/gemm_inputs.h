#pragma once

#include "backend/cpu/kernels/math.h"

// Stages a GEMM's inputs in the form and order in which its tiles read them.
namespace lockstep::cpu::LOCKSTEP_PATH {

// Lane i of the result combines all the lanes of vectors[i].
template <int Count = kLanes, class Combine>
LOCKSTEP_INLINE Ints combine_lanes_of_each(const Ints* vectors, Combine combine) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    const auto first = as<Floats>(combine_lanes_of_each<Count / 2>(vectors, combine));
    const auto second = as<Floats>(combine_lanes_of_each<Count / 2>(vectors + Count / 2, combine));
    return combine(as<Ints>(even_lanes(first, second)), as<Ints>(odd_lanes(first, second)));
  }
}

struct Larger {
  LOCKSTEP_INLINE Ints operator()(Ints a, Ints b) const { return a > b ? a : b; }
};
struct Sum {  // It may wrap, since a chunk that is not finite has arbitrary levels.
  LOCKSTEP_INLINE Ints operator()(Ints a, Ints b) const { return as<Ints>(as<Words>(a) + as<Words>(b)); }
};

// Rounds chunks of inputs to 8 bits. It takes kLanes chunks at a time, so that one vector holds all their
// scales, and one all their totals.
class InputQuantizer {
 public:
  explicit InputQuantizer(const PanelLayout& layout)
      : zero_points_(layout.quant.zero_points),
        short_sums_(kShortInt4Sums && layout.format != WeightFormat::Int8 && !zero_points_),
        offset_(level_offset(layout.format, kInt8Offset)) {}

  // `to` is written by the next flush(), if not sooner.
  LOCKSTEP_INLINE void add(const float* from, int64_t count, QuantizedInputs* to) {
    Ints peak = {};  // Compared as integers, so that a NaN wins and reaches the scale.
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      values_[count_][v] = load_up_to(from + v * kLanes, count - v * kLanes);
      peak = Larger{}(peak, as<Ints>(magnitude(values_[count_][v])));
    }
    partial_[count_] = peak;
    targets_[count_] = to;
    prefetch_to_write(&to->scale);
    if (++count_ == kLanes) flush();
  }

  void flush() {
    const int64_t count = std::exchange(count_, 0);
    for (int64_t i = count; i < kLanes; ++i) partial_[i] = Ints{};
    const Floats scales = as<Floats>(combine_lanes_of_each(partial_, Larger{})) * (1.0F / 127);
    const Floats inverses = scales >= std::numeric_limits<float>::min() ? 1 / scales : Floats{};
    // A short sum takes the first two of every four inputs in its low half, and the others in its high half.
    const auto shifts = as<Words>(short_sums_ ? (lane_numbers() & 2) * 8 : Ints{});
    for (int64_t i = 0; i < count; ++i) {
      Words total = {};
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats rounder = splat(emulated::kRounder);
        const Words levels =
            as<Words>(mul_add(values_[i][v], splat(inverses[i]), rounder)) - as<Words>(rounder);
        store_bytes(targets_[i]->levels + v * kLanes, as<Ints>(levels));
        total += levels;
      }
      partial_[i] = as<Ints>(kShortInt4Sums ? total << shifts : total);
    }
    const Ints totals = combine_lanes_of_each(partial_, Sum{});
    Words corrections = as<Words>(totals) * static_cast<uint32_t>(-offset_);
    // The high half gets back what a negative low half has borrowed.
    if (short_sums_) corrections += (corrections & 0x8000) << 1;
    if (zero_points_) corrections = as<Words>(__builtin_convertvector(totals, Floats));
    for (int64_t i = 0; i < count; ++i) {
      targets_[i]->scale = scales[i];
      store(&targets_[i]->start, corrections[i]);
    }
  }

 private:
  static constexpr int kVectors = kChunkCols / kLanes;

  bool zero_points_;
  bool short_sums_;
  int offset_;
  int64_t count_ = 0;
  Floats values_[kLanes][kVectors];
  Ints partial_[kLanes];  // Of each chunk, lane by lane: first its peak, and then its total.
  QuantizedInputs* targets_[kLanes];
};

inline void stage_inputs(const GemmJob& job, Range rows) {
  const WeightFormat format = job.layout.format;
  const int64_t bytes = staged_chunk_bytes(format, kBf16Dot);
  const int64_t stride = job.tile_rows * bytes;
  const int64_t cols = job.args.weight.shape.cols;
  const int64_t chunks = job.layout.chunks;
  const int32_t* const order = job.args.weight.input_order;
  const float* const scales = job.args.weight.input_scales;
  const bool narrow = kBf16Dot && format == WeightFormat::BF16;
  float ordered[kChunkCols];
  InputQuantizer quantizer(job.layout);
  const auto row_at = [&](int64_t row) {
    return floats(job.args.in, job.in_rows != nullptr ? job.in_rows[row] : row);
  };
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* const inputs = row_at(row);
    const float* const next =
        row + 1 < rows.end ? row_at(row + 1) : nullptr;  // Another core may have written it.
    const auto chunk_at = [&](int64_t col) -> const float* {
      if (next != nullptr) prefetch_range(next + col, 4 * chunk_cols(format));
      if (order == nullptr) return inputs + col;
      for (int64_t i = 0; i < chunk_cols(format); ++i)
        ordered[i] = order[col + i] < 0 ? 0 : inputs[order[col + i]];
      for (int64_t i = 0; scales != nullptr && i < chunk_cols(format); ++i) ordered[i] *= scales[col + i];
      return ordered;
    };
    std::byte* to = job.staged + row / job.tile_rows * chunks * stride + row % job.tile_rows * bytes;
    if (is_integer(format)) {
      for (int64_t col = 0; col < cols; col += kChunkCols, to += stride)
        quantizer.add(chunk_at(col), cols - col, reinterpret_cast<QuantizedInputs*>(to));
      continue;
    }
    for (int64_t col = 0; col < cols; col += 16, to += stride) {
      const float* from = chunk_at(col);
      prefetch_to_write(to, 16 * stride);
      LOCKSTEP_UNROLL
      for (int64_t i = 0; i < 16; i += kLanes) {
        const Floats values = load_up_to(from + i, cols - col - i);
        narrow ? store(to + 2 * i, narrow_bf16(values)) : store(to + 4 * i, values);
      }
    }
  }
  if (is_integer(format)) quantizer.flush();
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
