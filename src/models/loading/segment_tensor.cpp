#include "models/loading/segment_tensor.h"

#include <algorithm>
#include <numeric>

#include "checkpoint/rounded.h"
#include "checkpoint/views.h"

namespace lockstep {
namespace {

// Calls visit(row, values) for each row. A value that is not finite is reported here, by its own tensor's
// name.
void for_each_row(const Tensor& tensor, const std::function<void(int64_t, const float*)>& visit) {
  for (const Block& block : tensor.row_blocks()) {
    std::vector<float> values = tensor.read_floats(block);
    require_finite(host_matrix(values.data(), DType::F32, block.rows.size(), tensor.cols()), tensor.origin());
    for (int64_t row = 0; row < block.rows.size(); ++row)
      visit(block.rows.begin + row, &values[row * tensor.cols()]);
  }
}

// Doubles hold any product of these sums. The result is cut to what a float holds.
std::vector<float> as_floats(const std::vector<double>& values) {
  std::vector<float> floats(values.size());
  std::ranges::transform(values, floats.begin(),
                         [](double value) { return static_cast<float>(std::min(value, 1e30)); });
  return floats;
}

std::vector<float> inverse_column_squares(const Tensor& tensor, Range cols) {
  std::vector<double> sums(tensor.cols());
  for_each_row(tensor, [&](int64_t, const float* values) {
    for (size_t col = 0; col < sums.size(); ++col) sums[col] += double{values[col]} * values[col];
  });
  const double floor =
      1e-6 * std::accumulate(sums.begin(), sums.end(), 0.0) / static_cast<double>(sums.size());
  for (double& sum : sums) sum = floor > 0 ? 1 / (sum + floor) : 1;
  return as_floats({sums.begin() + cols.begin, sums.begin() + cols.end});
}

std::vector<float> product_of_row_squares(const Int4Rule& rule, const TensorMap& sources, Range rows) {
  std::vector<double> gains(sources.at(rule.fed_by.front())->cols(), 1);
  if (!rule.norm.empty())
    for_each_row(*sources.at(rule.norm),
                 [&](int64_t i, const float* value) { gains[i] = *value + rule.norm_offset; });
  std::vector<double> products(rows.size(), 1);
  for (const std::string& name : rule.fed_by) {
    for_each_row(*sliced(sources.at(name), Axis::Rows, rows), [&](int64_t row, const float* values) {
      double sum = 0;
      for (size_t col = 0; col < gains.size(); ++col)
        sum += (gains[col] * values[col]) * (gains[col] * values[col]);
      products[row] *= sum;
    });
  }
  return as_floats(products);
}

}  // namespace

TensorPtr tensor_for(const Segment& segment, const TensorMap& sources) {
  const TensorPtr& tensor = sources.at(segment.source.name());
  if (!segment.is_rounded || segment.is_rounded_by_device()) return tensor;
  const Int4Rule& rule = segment.source.int4;
  ColumnImportance importance;
  if (!rule.reads_like.empty()) {
    importance = [like = sources.at(rule.reads_like)](Range cols) {
      return inverse_column_squares(*like, cols);
    };
  } else if (!rule.fed_by.empty()) {
    importance = [&sources, rule](Range cols) { return product_of_row_squares(rule, sources, cols); };
  }
  return rounded(tensor, segment.quantization.format, std::move(importance));
}

}  // namespace lockstep
