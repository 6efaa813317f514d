#pragma once

#include "checkpoint/quantizers/scheme.h"
#include "checkpoint/raw_tensor.h"

namespace lockstep {

// The tensors of one quantized module, such as model.layers.0.mlp.up_proj, which its reader takes out of the
// checkpoint one by one. `part` is the last word of a tensor's name.
class QuantizedModule {
 public:
  // `main_part` holds the levels.
  QuantizedModule(TensorMap& tensors, const std::string& name, const std::string& main_part);

  const std::string& origin() const { return origin_; }
  bool has(const std::string& part) const { return tensors_.contains(name_ + "." + part); }
  TensorPtr take_floats(const std::string& part);
  RawTensorPtr take_raw(const std::string& part, const std::vector<std::string>& types, size_t most_axes = 2);
  // Takes a list of each column's group, which must be below `groups`.
  std::vector<int32_t> take_column_groups(const std::string& part, int64_t cols, int64_t groups);

 private:
  TensorPtr take(const std::string& part, size_t most_axes = 2);

  TensorMap& tensors_;
  std::string name_;
  std::string origin_;
};

// Throws unless the tensor has this shape, which the module's other tensors imply.
void expect_part_shape(const Tensor& tensor, const Shape& expected);

// A word holds 32 / bits fields, the first in its lowest bits. These are the words that hold some fields.
inline Range words_of(Range fields, int bits) {
  return {fields.begin * bits / 32, ceil_div(fields.end * bits, 32)};
}

// Field `index` of a row of words, less half of its range.
inline int8_t level_of_field(const uint32_t* words, int64_t index, int bits) {
  const uint32_t field = words[index * bits / 32] >> (index * bits % 32) & ((1U << bits) - 1);
  return static_cast<int8_t>(static_cast<int>(field) - (1 << (bits - 1)));
}

// All fields of a word, each less half of its range, as the first 32 / bits bytes of the result.
inline uint64_t levels_of_word(uint32_t word, int bits) {
  if (bits == 8) return word ^ 0x80808080U;
  uint64_t bytes = word;
  bytes = (bytes | bytes << 16) & 0x0000ffff0000ffffU;
  bytes = (bytes | bytes << 8) & 0x00ff00ff00ff00ffU;
  bytes = (bytes | bytes << 4) & 0x0f0f0f0f0f0f0f0fU;
  // Adds 128 - 8 and takes 128 away, with no carry.
  return (bytes + 0x7878787878787878U) ^ 0x8080808080808080U;
}

// Each gives the module's weight, as a matrix [outputs, inputs].
TensorPtr read_packed_by_column(QuantizedModule& module, const QuantScheme& scheme,
                                const TensorPtr& input_divisors);
TensorPtr read_packed_by_row(QuantizedModule& module, const QuantScheme& scheme, DType model_dtype);
TensorPtr read_mxfp4(QuantizedModule& module);

}  // namespace lockstep
