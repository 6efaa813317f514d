#pragma once

#include <cstdint>

#include "backend/ops.h"
#include "backend/sampling.h"

// What a vector path provides. The sources under kernels/ are compiled once for each path. A kernel does one
// task on one thread, and how work is cut into tasks never changes a result.
namespace lockstep::cpu {

enum class WeightFormat { F32, F16, BF16, Fp8, Int8, Int4, Fp4 };

constexpr bool has_scales(WeightFormat format) { return format >= WeightFormat::Fp8; }
constexpr bool is_integer(WeightFormat format) { return format >= WeightFormat::Int8; }

// A packed matrix is a sequence of panels of `width` outputs. A panel holds a header for each quantization
// group, if it has any, and then chunks of inputs. Both are padded with zeros. The outputs vary fastest, so
// that one vector holds neighbouring outputs:
//   a header:    [width] scales, then perhaps [width] zero points
//   fp32, fp16:  [16 inputs][width]
//   bf16:        [8 pairs of inputs][width][2]
//   fp8:         [16 inputs][width bytes, in the order of byte_place()]
//   integers:    [8 or 4 words of a chunk of PackedLevels][width][4 bytes]
constexpr int64_t chunk_cols(WeightFormat format) { return is_integer(format) ? kChunkCols : 16; }
constexpr int64_t chunk_bytes_per_output(WeightFormat format) {
  if (format == WeightFormat::F32) return 64;
  return has_scales(format) && format != WeightFormat::Int8 ? 16 : 32;
}

// Where an output has one byte, as in fp8 and for zero points, the panel's two halves take turns. Shifts of
// 16-bit lanes then part them.
constexpr int64_t byte_place(int64_t output, int64_t width) {
  return output % (width / 2) * 2 + output / (width / 2);
}

struct PanelLayout {
  WeightFormat format = WeightFormat::F32;
  int64_t width = 0;
  int64_t panels = 0;
  int64_t chunks = 0;
  uint8_t int8_offset = 0;  // Added to each int8 weight, for a dot product that wants them unsigned.
  QuantFormat quant;
  int64_t groups = 0;
  int64_t group_chunks = 1;

  int64_t header_bytes() const { return width * quant.group_header_bytes(); }
  int64_t all_header_bytes() const { return round_up(groups * header_bytes(), 64); }  // Whole cache lines.
  int64_t chunk_bytes() const { return width * chunk_bytes_per_output(format); }
  int64_t panel_bytes() const { return all_header_bytes() + chunks * chunk_bytes(); }
  int64_t bytes() const { return panels * panel_bytes(); }
};

// One row's inputs to a chunk of integer weights.
struct QuantizedInputs {
  int8_t levels[kChunkCols];
  float scale;
  union {
    float total;    // For weights with zero points: the sum of `levels`, which those multiply.
    int32_t start;  // For the others: what a lane's dot product starts from, to make up for level_offset().
  };
};

inline constexpr int kFp4Offset = 12;  // Added to fp4's levels, for a dot product that wants them unsigned.

// What a dot product finds added to each integer weight.
constexpr int level_offset(WeightFormat format, uint8_t int8_offset) {
  return format == WeightFormat::Int8 ? int8_offset : format == WeightFormat::Int4 ? 8 : kFp4Offset;
}

// The bytes of one row's inputs to a chunk: quantized, bf16 for a bf16 dot product, or else fp32.
constexpr int64_t staged_chunk_bytes(WeightFormat format, bool bf16_dot) {
  if (is_integer(format)) return sizeof(QuantizedInputs);
  return format == WeightFormat::BF16 && bf16_dot ? 32 : 64;
}

// A linear op on a block of rows. Its inputs are first staged as [tile][chunk][row of the tile].
struct GemmJob {
  LinearArgs args;
  bool softplus = false;             // In place of args.activation.
  const int32_t* in_rows = nullptr;  // Optional, [args.in.rows]: where in args.in each row is.
  PanelLayout layout;
  std::byte* staged = nullptr;
  int64_t tile_rows = 0;       // From Kernels::tile_rows_for().
  int64_t block_chunks = 0;    // How much of a panel all tiles pass over before any goes further.
  int64_t prefetch_bytes = 0;  // How far past the block in use weights are fetched. 0 leaves it to hardware.
};

// A page holds, for each KV head, keys [dims][kPageTokens] and then values [kPageTokens][dims]; but see
// kInPairs.
constexpr int64_t cache_dims(int64_t head_dim) { return round_up(head_dim, 16); }
constexpr int64_t head_page_bytes(int64_t head_dim, DType type) {
  return 2 * kPageTokens * cache_dims(head_dim) * size_of(type);
}

inline constexpr int64_t kQueryTile = 6;
inline constexpr int64_t kVectorPadding = 64;  // Floats that hold any path's widest group of vectors.

constexpr int64_t attention_scratch_floats(int64_t head_dim, int64_t positions) {
  return kQueryTile * (2 * round_up(head_dim, kVectorPadding) + round_up(positions, kVectorPadding));
}
inline constexpr int64_t kScanScratchFloats = kMaxStateSize * kVectorPadding;

struct LogitSummary {
  float max = 0;
  float sum = 0;  // Of exp(logit - max). NaN if any logit is not finite.
};

struct Draw {
  int32_t token = -1;
  float key = 0;  // z + gumbel.
};

struct Kernels {
  const char* name;
  const char* tuning_name;  // Paths that differ only in their integer products share tuning profiles.
  int64_t panel_width;
  int64_t max_tile_rows;
  int64_t max_integer_tile_rows;  // Divides max_tile_rows.
  bool bf16_dot;
  uint8_t int8_offset;

  // The least tile height that there is a kernel for, and that holds `rows` (at most tallest_tile()).
  int64_t (*tile_rows_for)(int64_t rows);
  void (*stage_inputs)(const GemmJob& job, Range rows);
  // `sums` has room for panel_width floats for each row of the tiles.
  void (*multiply_panel)(const GemmJob& job, int64_t panel, Range tiles, float* sums);

  void (*add_norm)(const Step& step, const AddNormArgs& args, Range rows);
  float (*sum_of_squares)(const float* values, int64_t count);
  void (*rescale)(float* values, int64_t count, float factor, const float* optional_weight);
  void (*gate)(const GateArgs& args, Range rows);
  // logits[row, output] = in[row] . weight[output], where `weight` is dense and as wide as `in`.
  void (*router_logits)(const Matrix& in, const float* weight, Range rows, Range outputs,
                        const Matrix& logits);
  void (*add_scaled)(float* sums, const float* values, int64_t count, float factor);

  void (*store_keys_and_values)(const Step& step, const AttentionArgs& args, DType cache_type,
                                int64_t kv_head, Range rows);
  void (*attend)(const Step& step, const AttentionArgs& args, DType cache_type, int64_t kv_head, Range rows,
                 float* scratch);

  // `channels` begins at a multiple of kVectorPadding.
  void (*causal_conv)(const Step& step, const ConvArgs& args, Range channels, Range runs);
  // args.out holds dt on entry.
  void (*selective_scan)(const Step& step, const SelectiveScanArgs& args, Range channels, Range runs,
                         float* scratch);
  void (*ssd_scan)(const Run& run, const SsdScanArgs& args, int64_t head);
  void (*delta_scan)(const Run& run, const DeltaScanArgs& args, int64_t head);

  float (*largest)(const float* values, int64_t count);
  LogitSummary (*summarize)(const float* logits, int64_t count);
  // The first index from `from` whose value is at least `floor`, or else `count`.
  int64_t (*find_at_least)(const float* values, int64_t from, int64_t count, float floor);
  // The sum of exp(value - max) over the values of at least `floor`.
  float (*mass_at_least)(const float* values, int64_t count, float max, float floor);
  void (*divide)(float* values, int64_t count, float divisor);
  // The winner among those of `tokens` whose z is at least `floor`. z[0] belongs to tokens.begin.
  Draw (*draw)(const float* z, Range tokens, float floor, const SampleRequest& request);

  // For ceilings. `bytes` is a multiple of 64 KiB. spin_multiplier() returns the operations that it did.
  void (*read_memory)(const std::byte* data, int64_t bytes, int streams, int64_t prefetch_bytes);
  double (*spin_multiplier)(WeightFormat format, int64_t rounds);

  int64_t tallest_tile(WeightFormat format) const {
    return is_integer(format) ? max_integer_tile_rows : max_tile_rows;
  }
};

extern const Kernels kAvx512Bf16Kernels;
extern const Kernels kAvx512VnniKernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kPortableKernels;

inline float* floats(const Matrix& matrix, int64_t row) {
  return reinterpret_cast<float*>(matrix.data) + row * matrix.stride;
}

inline int64_t position_of(const Step& step, int64_t row) {
  const Run& run = step.runs[step.row_runs[row]];
  return run.position + (row - run.first_row);
}

}  // namespace lockstep::cpu
