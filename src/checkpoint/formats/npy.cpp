#include "checkpoint/formats/npy.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <utility>

#include "core/error.h"

namespace lockstep {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int64_t kMaxHeaderBytes = 10'000;  // NumPy's own limit.

std::string_view without_blanks(std::string_view text) {
  return text.substr(std::min(text.size(), text.find_first_not_of(' ')));
}

// The header is a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }
class Header {
 public:
  Header(std::string_view text, const std::string& origin) : text_(text), origin_(origin) {}

  std::string_view type() const { return enclosed("descr", '\'', '\''); }

  bool column_major() const {
    const std::string_view value = after("fortran_order");
    if (!value.starts_with("True") && !value.starts_with("False")) broken("fortran_order");
    return value.starts_with("True");
  }

  Shape shape() const {
    Shape shape;
    for (std::string_view rest = without_blanks(enclosed("shape", '(', ')')); !rest.empty();) {
      const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), shape.emplace_back());
      rest = without_blanks(rest.substr(end - rest.data()));
      if (error != std::errc() || (!rest.empty() && rest[0] != ',')) broken("shape");
      rest = without_blanks(rest.substr(rest.empty() ? 0 : 1));
    }
    if (!element_count(shape)) broken("shape");
    return shape;
  }

 private:
  [[noreturn]] void broken(std::string_view key) const {
    fail("{} has no valid {} in its header: {}", origin_, key, excerpt(text_));
  }

  std::string_view after(std::string_view key) const {
    const std::string label = fmt::format("'{}':", key);
    const size_t at = text_.find(label);
    if (at == std::string_view::npos) broken(key);
    return without_blanks(text_.substr(at + label.size()));
  }

  std::string_view enclosed(std::string_view key, char open, char close) const {
    const std::string_view value = after(key);
    const size_t end = value.find(close, 1);
    if (!value.starts_with(open) || end == std::string_view::npos) broken(key);
    return value.substr(1, end - 1);
  }

  std::string_view text_;
  const std::string& origin_;
};

std::optional<DType> dtype_of(std::string_view type) {
  if (type == "<f4") return DType::F32;
  if (type == "<f2") return DType::F16;
  if (type == "|V2" || type == "<V2") return DType::BF16;
  return std::nullopt;
}

}  // namespace

TensorPtr read_npy(const Bytes& header, const BytesPtr& data, const std::string& origin) {
  // The magic, two bytes of version, and the header's length: 2 bytes in version 1, then 4.
  const std::string start = header.head(kMaxHeaderBytes);
  if (start.size() < 12 || !start.starts_with(kMagic) || start[6] < 1 || start[6] > 3) {
    fail("{} is not a NumPy array", origin);
  }
  const size_t text_begin = start[6] == 1 ? 10 : 12;
  uint32_t length = 0;
  std::memcpy(&length, &start[8], text_begin - 8);
  if (length > start.size() - text_begin) fail("{} has a header of the impossible length {}", origin, length);

  const Header fields(std::string_view(start).substr(text_begin, length), origin);
  const Shape shape = fields.shape();
  const std::optional<DType> dtype = dtype_of(fields.type());
  if (!dtype) {
    return unreadable_tensor(
        {origin, shape, DType::F32,
         fmt::format("has type {}; expected bfloat16, float16 or float32", excerpt(fields.type()))});
  }
  const auto data_begin = static_cast<int64_t>(text_begin + length);
  const int64_t expected = data_begin + *element_count(shape) * size_of(*dtype);
  if (data->size() != expected) {
    fail("{} has {} bytes; expected {} for {} of shape {}", origin, data->size(), expected, name_of(*dtype),
         shape_text(shape));
  }
  Shape strides;
  if (fields.column_major()) {
    int64_t stride = 1;
    for (const int64_t size : shape) strides.push_back(std::exchange(stride, stride * size));
  }
  return stored_tensor({origin, shape, *dtype}, data, data_begin, strides);
}

}  // namespace lockstep
