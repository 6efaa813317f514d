#pragma once

#include "checkpoint/tensor.h"

namespace lockstep {

// Bytes of one element, for a type as safetensors spells it. Unset for the types that nothing here reads.
std::optional<int64_t> element_bytes(std::string_view type);

// A dense tensor of integers or FP8. It is no weight by itself, and refuses to be read as one, but quantized
// weights are made of such.
class RawTensor final : public Tensor {
 public:
  // element_bytes() knows `type`, and `description` has a defect. Throws if it does not fit `bytes`.
  RawTensor(Description description, std::string type, BytesPtr bytes, int64_t offset);

  const std::string& type() const { return type_; }
  void read(const Block& /*block*/, const Matrix& /*out*/) const override { expect_shape(shape()); }
  TensorPtr expert(int64_t index) const override;
  // Copies the block's elements, row after row.
  void read_elements(const Block& block, void* out) const;
  std::vector<uint32_t> read_words(const Block& block) const;  // For I32.
  std::vector<int64_t> read_integers() const;                  // All of it; for I32 and I64.

 private:
  std::string type_;
  BytesPtr bytes_;
  int64_t offset_;
};
using RawTensorPtr = std::shared_ptr<const RawTensor>;

}  // namespace lockstep
