#include "checkpoint/raw_tensor.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace lockstep {

std::optional<int64_t> element_bytes(std::string_view type) {
  if (type == "I64") return 8;
  if (type == "F32" || type == "I32") return 4;
  if (type == "F16" || type == "BF16") return 2;
  if (type == "I8" || type == "U8" || type == "F8_E4M3") return 1;
  return std::nullopt;
}

RawTensor::RawTensor(Description description, std::string type, BytesPtr bytes, int64_t offset)
    : Tensor(std::move(description)), type_(std::move(type)), bytes_(std::move(bytes)), offset_(offset) {
  const std::optional<int64_t> count = element_count(shape());
  if (!count || offset < 0 || offset > bytes_->size() - *count * element_bytes(type_).value()) {
    fail("{} does not fit its {} bytes of storage: it has shape {}, from byte {}", origin(), bytes_->size(),
         shape_text(shape()), offset);
  }
}

TensorPtr RawTensor::expert(int64_t index) const {
  return std::make_shared<RawTensor>(describe_expert(index), type_, bytes_,
                                     offset_ + index * cols() * element_bytes(type_).value());
}

void RawTensor::read_elements(const Block& block, void* out) const {
  // Reading past this much costs about as much as one more call to the kernel.
  constexpr int64_t kLargestGap = 4096;
  constexpr int64_t kStagingBytes = 256 << 10;
  const int64_t element = element_bytes(type_).value();
  const int64_t stride = cols() * element;
  const int64_t wanted = block.cols.size() * element;
  const int64_t start = offset_ + block.rows.begin * stride + block.cols.begin * element;
  if (wanted == stride) return bytes_->read(start, out, block.rows.size() * stride);
  const int64_t step = stride - wanted > kLargestGap ? 1 : ceil_div(kStagingBytes, stride);
  std::vector<std::byte> staging((step - 1) * stride + wanted);
  for (int64_t first = 0; first < block.rows.size(); first += step) {
    const int64_t rows = std::min(step, block.rows.size() - first);
    bytes_->read(start + first * stride, staging.data(), (rows - 1) * stride + wanted);
    for (int64_t row = 0; row < rows; ++row)
      std::memcpy(static_cast<std::byte*>(out) + (first + row) * wanted, &staging[row * stride], wanted);
  }
}

std::vector<uint32_t> RawTensor::read_words(const Block& block) const {
  std::vector<uint32_t> words(block.rows.size() * block.cols.size());
  read_elements(block, words.data());
  return words;
}

std::vector<int64_t> RawTensor::read_integers() const {
  std::vector<int64_t> values(rows() * cols());
  if (type_ == "I64") {
    read_elements(all(), values.data());
  } else {
    std::ranges::transform(read_words(all()), values.begin(),
                           [](uint32_t word) { return static_cast<int32_t>(word); });
  }
  return values;
}

}  // namespace lockstep
