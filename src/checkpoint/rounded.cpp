#include "checkpoint/rounded.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "checkpoint/quantized.h"
#include "core/error.h"
#include "core/rounding.h"
#include "core/spread.h"

namespace lockstep {
namespace {

class Rounded final : public QuantizedTensor {
 public:
  Rounded(const TensorPtr& source, const QuantFormat& format, ColumnImportance importance)
      : QuantizedTensor({.origin = source->origin(),
                         .shape = {source->rows(), source->cols()},
                         .dtype = source->dtype(),
                         .quantization = {.format = format,
                                          .least_block_rows = source->quantization().least_block_rows}}),
        source_(source),
        importance_of_(std::move(importance)) {}

  void fill_levels(const Block& block, Levels& out, int64_t first_row) const override {
    const Quantization element = quantization().format.element;
    const Range groups = quantization().groups_of(block.cols);
    const Range covered{groups.begin * kChunkCols, std::min(cols(), groups.end * kChunkCols)};
    const std::vector<float> values = source_->read_floats({block.rows, covered});
    const bool int4 = element == Quantization::Int4;
    if (int4) learn_importance(covered);
    spread_over_cores(block.rows.size(), std::ssize(values) * (int4 ? 5 : 1), [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        for (int64_t group = groups.begin; group < groups.end; ++group) {
          const int64_t first = group * kChunkCols;
          const int64_t count = std::min(kChunkCols, covered.end - first);
          Chunk weights{};
          std::copy_n(&values[row * covered.size() + first - covered.begin], count, weights.begin());
          const RoundedChunk chunk =
              int4 ? round_to_int4(weights, importance_[group - groups.begin]) : round_to_int8(weights);
          if (!std::isfinite(chunk.scale))
            fail("{} holds a value that is not finite, or too large for {}", origin(), name_of(element));
          const Range wanted{std::max(first, block.cols.begin), std::min(first + count, block.cols.end)};
          std::copy_n(&chunk.levels[wanted.begin - first], wanted.size(),
                      &out.levels[(first_row + row) * out.cols + wanted.begin - block.cols.begin]);
          out.scales[(first_row + row) * out.groups + group] = chunk.scale;
          out.zeros[(first_row + row) * out.groups + group] = chunk.zero;
        }
      }
    });
  }

 private:
  // It takes reading other matrices, so it is kept while block after block has the same columns.
  void learn_importance(Range cols) const {
    constexpr float kLeastShare = 1e-6F;  // Of the chunk's most important column, so that none is given up.
    if (cols.begin == known_.begin && cols.end == known_.end) return;
    const std::vector<float> values =
        importance_of_ ? importance_of_(cols) : std::vector<float>(cols.size(), 1);
    importance_.assign(chunk_count(cols.size()), {});
    for (int64_t first = 0; first < cols.size(); first += kChunkCols) {
      const auto part = std::span(values).subspan(first, std::min(kChunkCols, cols.size() - first));
      const float most = std::ranges::max(part);
      std::ranges::transform(part, importance_[first / kChunkCols].begin(),
                             [&](float value) { return most > 0 ? std::max(value / most, kLeastShare) : 1; });
    }
    known_ = cols;
  }

  TensorPtr source_;
  ColumnImportance importance_of_;
  mutable Range known_;
  mutable std::vector<Chunk> importance_;  // Of the columns known_. Padding has none.
};

}  // namespace

TensorPtr rounded(const TensorPtr& tensor, const QuantFormat& format, ColumnImportance importance) {
  return std::make_shared<Rounded>(tensor, format, std::move(importance));
}

}  // namespace lockstep
