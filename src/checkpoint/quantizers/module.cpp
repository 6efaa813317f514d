#include "checkpoint/quantizers/module.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"

namespace lockstep {

QuantizedModule::QuantizedModule(TensorMap& tensors, const std::string& name, const std::string& main_part)
    : tensors_(tensors), name_(name), origin_(tensors.at(name + "." + main_part)->origin()) {}

TensorPtr QuantizedModule::take(const std::string& part, size_t most_axes) {
  if (!has(part)) fail("{} is quantized, but there is no {}.{} beside it", origin_, excerpt(name_), part);
  TensorPtr tensor = tensors_.extract(name_ + "." + part).mapped();
  if (tensor->shape().size() > most_axes || tensor->rows() * tensor->cols() == 0)
    fail("{} has shape {}; expected a matrix or a vector", tensor->origin(), shape_text(tensor->shape()));
  return tensor;
}

TensorPtr QuantizedModule::take_floats(const std::string& part) {
  TensorPtr tensor = take(part);
  tensor->expect_shape(tensor->shape());  // Throws for any other type.
  return tensor;
}

RawTensorPtr QuantizedModule::take_raw(const std::string& part, const std::vector<std::string>& types,
                                       size_t most_axes) {
  const TensorPtr tensor = take(part, most_axes);
  RawTensorPtr raw = std::dynamic_pointer_cast<const RawTensor>(tensor);
  if (!raw || std::ranges::count(types, raw->type()) == 0) {
    fail("{} {}; expected a contiguous tensor of {}. {}", tensor->origin(),
         raw ? "has type " + raw->type() : "has another type", fmt::join(types, " or "), kOtherFormatAdvice);
  }
  return raw;
}

std::vector<int32_t> QuantizedModule::take_column_groups(const std::string& part, int64_t cols,
                                                         int64_t groups) {
  const RawTensorPtr list = take_raw(part, {"I32", "I64"});
  expect_part_shape(*list, {cols});
  const std::vector<int64_t> found = list->read_integers();
  for (const int64_t group : found) {
    if (group < 0 || group >= groups)
      fail("{} names group {}; expected 0 to {}", list->origin(), group, groups - 1);
  }
  return {found.begin(), found.end()};
}

void expect_part_shape(const Tensor& tensor, const Shape& expected) {
  if (tensor.shape() == expected) return;
  fail("{} has shape {}; the tensors beside it call for {}", tensor.origin(), shape_text(tensor.shape()),
       shape_text(expected));
}

}  // namespace lockstep
