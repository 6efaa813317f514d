#include "models/loading/loader.h"

#include <algorithm>
#include <cmath>

#include "core/philox.h"
#include "models/loading/matrix_loader.h"
#include "models/loading/placement.h"

namespace lockstep {
namespace {

std::vector<float> read_floats(const Weight& weight, const TensorMap& sources) {
  const int64_t cols = weight.shape.cols;
  std::vector<float> values(weight.shape.rows * cols);
  for (const Placement& placement : place(weight, sources, {0, weight.shape.rows})) {
    const std::vector<float> part = placement.tensor->read_floats(placement.block);
    const Source& source = placement.segment->source;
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
  for (const Segment& segment : weight.segments) {
    const int64_t count = segment.block.rows.size() * weight.shape.cols;
    if (segment.source.absent()) std::fill_n(next, count, 0.0F);
    next += count;
  }
}

void upload_floats(Backend& backend, const Weight& weight, const std::vector<float>& stored) {
  const auto [rows, cols, format] = weight.shape;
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

void upload_input_order(Backend& backend, const Weight& weight) {
  if (!weight.input_order.empty())
    backend.memory().upload(weight.input_order_data, weight.input_order.data(),
                            weight.shape.cols * sizeof(int32_t));
  if (!weight.input_scales.empty())
    backend.memory().upload(weight.input_scales_data, weight.input_scales.data(),
                            weight.shape.cols * sizeof(float));
}

}  // namespace

void load_weights(Backend& backend, const std::vector<Weight>& weights, const TensorMap& sources) {
  MatrixLoader matrices(backend, sources);
  for (const Weight& weight : weights) {
    if (weight.floats) {
      upload_floats(backend, weight, read_floats(weight, sources));
    } else {
      matrices.load(weight);
      upload_input_order(backend, weight);
    }
  }
}

void randomize_weights(Backend& backend, const std::vector<Weight>& weights, int rank) {
  // With a small embedding, attention makes a sequence's tokens alike, and they all choose the same experts.
  const bool has_experts = std::ranges::count(weights, MatrixRole::Expert, &Weight::role) > 0;
  uint64_t seed = 0;
  for (const Weight& weight : weights) {
    ++seed;
    if (!weight.floats) {
      // Uniform within ±sqrt(3 / inputs) has variance 1 / inputs, so outputs vary as much as inputs do.
      const bool is_loud = has_experts && weight.role == MatrixRole::Embedding;
      const auto inputs = static_cast<float>(is_loud ? 1 : weight.segments.back().source.cols());
      backend.memory().fill_random({weight.data, weight.shape}, static_cast<uint64_t>(rank) << 32 | seed,
                                   std::sqrt(3 / inputs));
      upload_input_order(backend, weight);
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
