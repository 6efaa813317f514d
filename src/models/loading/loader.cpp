#include "models/loading/loader.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/quantized.h"
#include "core/error.h"
#include "core/philox.h"

namespace lockstep {
namespace {

constexpr int64_t kBlockElements = 1 << 20;

// A weight is joined from blocks of stored tensors, and loaded a range of rows at a time. This says where one
// block goes in the buffer for that range: from (row, col) on, in every row_step-th row.
struct Placement {
  const Source* source;
  const Tensor* tensor;
  Block block;
  int64_t row;
  int64_t row_step;
  int64_t col;

  Matrix within(const Matrix& out) const {
    return {out.columns(col, 0).row(row), out.dtype, block.rows.size(), block.cols.size(),
            out.stride * row_step};
  }
};

// The blocks that make up `rows` of the weight. With Join::Interleave, both ends of `rows` must be even.
std::vector<Placement> place(const Weight& weight, const TensorMap& sources, Range rows) {
  const int64_t step = weight.join == Join::Interleave ? 2 : 1;
  std::vector<Placement> placements;
  int64_t first_row = 0;
  int64_t col = 0;
  for (size_t i = 0; i < weight.segments.size(); ++i) {
    const auto& [source, block] = weight.segments[i];
    const int64_t begin = std::max<int64_t>(rows.begin / step - first_row, 0);
    const int64_t end = std::min(rows.end / step - first_row, block.rows.size());
    if (begin < end && !source.absent()) {
      const int64_t row = step == 2 ? static_cast<int64_t>(i) : first_row + begin - rows.begin;
      const Block wanted{{block.rows.begin + begin, block.rows.begin + end}, block.cols};
      placements.push_back({&source, sources.at(source.name()).get(), wanted, row, step, col});
    }
    if (weight.join == Join::Stack) first_row += block.rows.size();
    if (weight.join == Join::SideBySide) col += block.cols.size();
  }
  return placements;
}

// Copies already quantized values and scales unchanged. False if any part must be quantized anew.
bool copy_groups(const std::vector<Placement>& placements, const GroupedRows& out) {
  return std::all_of(placements.begin(), placements.end(), [&](const Placement& placement) {
    GroupedRows target = out.at(placement.row, placement.col / kQuantGroup);
    target.stride *= placement.row_step;
    return placement.col % kQuantGroup == 0 && placement.tensor->read_groups(placement.block, target);
  });
}

void quantize_joined(const Matrix& values, const std::vector<Placement>& placements, const GroupedRows& out) {
  try {
    quantize_matrix(values, out, placements.front().tensor->origin());
  } catch (const Error&) {
    // Quantize each part again by itself, so that the error names the tensor that caused it.
    for (const Placement& part : placements) quantize_matrix(part.within(values), out, part.tensor->origin());
    throw;
  }
}

class MatrixLoader {
 public:
  MatrixLoader(Backend& backend, const TensorMap& sources) : backend_(backend), sources_(sources) {}

  void load(const Weight& weight) {
    const MatrixShape& shape = weight.shape;
    const int64_t step = std::max<int64_t>(kBlockElements / shape.cols / kPackRows, 1) * kPackRows;
    for (int64_t first = 0; first < shape.rows; first += step) {
      backend_.memory().pack({weight.data, shape}, read(weight, {first, std::min(shape.rows, first + step)}));
    }
  }

 private:
  HostRows read(const Weight& weight, Range rows) {
    const std::vector<Placement> placements = place(weight, sources_, rows);
    const auto read_dense = [&](DType dtype) {
      dense_.resize(std::max<size_t>(dense_.size(), rows.size() * weight.shape.cols * size_of(dtype)));
      const Matrix out = host_matrix(dense_.data(), dtype, rows.size(), weight.shape.cols);
      for (const Placement& placement : placements)
        placement.tensor->read(placement.block, placement.within(out));
      return out;
    };
    if (!is_grouped(weight.shape.quantization))
      return {rows.begin, rows.size(), read_dense(backend_.info().dtype).data};

    const GroupedRows out = grouped_.reserve(weight.shape.quantization, rows.size(), weight.shape.cols);
    if (!copy_groups(placements, out)) quantize_joined(read_dense(DType::F32), placements, out);
    return {rows.begin, rows.size(), out.values, out.scales};
  }

  Backend& backend_;
  const TensorMap& sources_;
  std::vector<std::byte> dense_;
  GroupedBuffer grouped_;
};

std::vector<float> read_floats(const Weight& weight, const TensorMap& sources) {
  const int64_t cols = weight.shape.cols;
  std::vector<float> values(weight.shape.rows * cols);
  for (const Placement& placement : place(weight, sources, {0, weight.shape.rows})) {
    const std::vector<float> part = placement.tensor->read_floats(placement.block);
    const Source& source = *placement.source;
    const int64_t part_cols = placement.block.cols.size();
    for (int64_t row = 0; row < placement.block.rows.size(); ++row) {
      float* target = &values[(placement.row + row * placement.row_step) * cols + placement.col];
      for (int64_t col = 0; col < part_cols; ++col)
        target[col] += (part[row * part_cols + col] + source.offset) * source.factor;
    }
  }
  return values;
}

// Zeroes the parts of a fused bias that the model lacks, such as GPT-J's for q, k and v. Random values there
// would count on some back ends and not on others: see LinearArgs::bias_from.
void zero_absent_rows(const Weight& weight, std::vector<float>& values) {
  if (weight.join != Join::Stack) return;
  auto next = values.begin();
  for (const auto& [source, block] : weight.segments) {
    const int64_t count = block.rows.size() * weight.shape.cols;
    if (source.absent()) std::fill_n(next, count, 0.0F);
    next += count;
  }
}

void upload_floats(Backend& backend, const Weight& weight, const std::vector<float>& stored) {
  const auto [rows, cols, quantization] = weight.shape;
  const auto& zeroed = weight.floats->zeroed;
  std::vector<float> values(stored.size());
  for (int64_t row = 0; row < rows; ++row) {
    if (row >= zeroed.rows.begin && row < zeroed.rows.end && row % zeroed.head_dim >= zeroed.first_dim)
      continue;
    for (int64_t col = 0; col < cols; ++col) {
      const float value = stored[row * cols + col];
      values[weight.floats->transposed ? col * rows + row : row * cols + col] =
          weight.floats->negative_exp ? -std::exp(value) : value;
    }
  }
  backend.memory().upload(weight.data, values.data(), std::ssize(values) * size_of(DType::F32));
}

}  // namespace

void load_weights(Backend& backend, const std::vector<Weight>& weights, const TensorMap& sources) {
  MatrixLoader matrices(backend, sources);
  for (const Weight& weight : weights) {
    if (weight.floats) {
      upload_floats(backend, weight, read_floats(weight, sources));
    } else {
      matrices.load(weight);
    }
  }
}

void randomize_weights(Backend& backend, const std::vector<Weight>& weights, int rank) {
  uint64_t seed = 0;
  for (const Weight& weight : weights) {
    ++seed;
    if (!weight.floats) {
      // Uniform within ±sqrt(3 / inputs) has variance 1 / inputs, so outputs vary as much as inputs do.
      const auto inputs = static_cast<float>(weight.segments.back().source.cols());
      backend.memory().fill_random({weight.data, weight.shape}, static_cast<uint64_t>(rank) << 32 | seed,
                                   std::sqrt(3 / inputs));
      continue;
    }
    std::vector<float> values(weight.shape.rows * weight.shape.cols);
    for (uint32_t i = 0; i < values.size(); ++i) {
      const float unit = 2 * unit_interval(philox(seed, {{i, 0, 0, 0}}).word[0]) - 1;
      values[i] = weight.floats->random_center + weight.floats->random_spread * unit;
    }
    zero_absent_rows(weight, values);
    upload_floats(backend, weight, values);
  }
}

}  // namespace lockstep
