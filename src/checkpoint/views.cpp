#include "checkpoint/views.h"

#include <algorithm>

namespace lockstep {
namespace {

Range& along(Block& block, Axis axis) { return axis == Axis::Rows ? block.rows : block.cols; }

int64_t length(const Tensor& tensor, Axis axis) { return axis == Axis::Rows ? tensor.rows() : tensor.cols(); }

Block shifted(Block block, Axis axis, int64_t by) {
  along(block, axis).begin += by;
  along(block, axis).end += by;
  return block;
}

Tensor::Description resized(const Tensor& tensor, Axis axis, int64_t size, const std::string& label = "") {
  Shape shape = axis == Axis::Rows ? tensor.shape() : Shape{tensor.rows(), 0};
  shape[axis == Axis::Rows ? 0 : 1] = size;
  // All rows of a quantized tensor have the same groups. A view that moves columns gives only values.
  return {.origin = label + tensor.origin(),
          .shape = shape,
          .dtype = tensor.dtype(),
          .quantization = axis == Axis::Rows ? tensor.quantization() : StoredQuantization{}};
}

class Sliced final : public Tensor {
 public:
  Sliced(const TensorPtr& whole, Axis axis, Range range, const std::string& label)
      : Tensor(resized(*whole, axis, range.size(), label)), whole_(whole), axis_(axis), first_(range.begin) {}

  void read(const Block& block, const Matrix& out) const override {
    whole_->read(shifted(block, axis_, first_), out);
  }
  void fill_levels(const Block& block, Levels& out, int64_t first_row) const override {
    whole_->fill_levels(shifted(block, axis_, first_), out, first_row);
  }

 private:
  TensorPtr whole_;
  Axis axis_;
  int64_t first_;
};

template <class Element>
void transpose(const Matrix& from, const Matrix& to) {
  const auto* source = reinterpret_cast<const Element*>(from.data);
  const int64_t stride = from.stride;
  const int64_t cols = to.cols;
  for (int64_t row = 0; row < to.rows; ++row) {
    auto* target = reinterpret_cast<Element*>(to.row(row));
    for (int64_t col = 0; col < cols; ++col) target[col] = source[col * stride + row];
  }
}

class Transposed final : public Tensor {
 public:
  explicit Transposed(const TensorPtr& source)
      : Tensor({source->origin(), {source->cols(), source->rows()}, source->dtype()}), source_(source) {}

  void read(const Block& block, const Matrix& out) const override {
    constexpr int64_t kStrip = 32;  // Source rows at a time: whole cache lines of each row of `out`.
    // The padding keeps a strip's rows out of each other's cache sets.
    const int64_t stride = round_up(out.rows, 64) + 32;
    const auto strip = std::make_unique_for_overwrite<std::byte[]>(kStrip * stride * size_of(out.dtype));
    for (int64_t col = 0; col < out.cols; col += kStrip) {
      const Matrix part{strip.get(), out.dtype, std::min(kStrip, out.cols - col), out.rows, stride};
      source_->read({{block.cols.begin + col, block.cols.begin + col + part.rows}, block.rows}, part);
      (out.dtype == DType::F32 ? transpose<uint32_t> : transpose<uint16_t>)(part,
                                                                            out.columns(col, part.rows));
    }
  }

 private:
  TensorPtr source_;
};

class Joined final : public Tensor {
 public:
  Joined(const std::vector<TensorPtr>& parts, Axis axis, int64_t size)
      : Tensor(resized(*parts.front(), axis, size)), parts_(parts), axis_(axis) {}

  void read(const Block& block, const Matrix& out) const override {
    for (const auto& [part, inner, at] : pieces(block)) {
      part->read(inner, axis_ == Axis::Rows ? out.row_range(at, inner.rows.size())
                                            : out.columns(at, inner.cols.size()));
    }
  }

  void fill_levels(const Block& block, Levels& out, int64_t first_row) const override {
    for (const auto& [part, inner, at] : pieces(block)) part->fill_levels(inner, out, first_row + at);
  }

 private:
  struct Piece {
    const Tensor* part;
    Block inner;  // Within the part.
    int64_t at;   // Within the block that was asked for.
  };

  std::vector<Piece> pieces(Block block) const {
    const Range wanted = along(block, axis_);
    std::vector<Piece> found;
    int64_t begin = 0;
    for (const TensorPtr& part : parts_) {
      const int64_t end = begin + length(*part, axis_);
      const Range shared{std::max(begin, wanted.begin), std::min(end, wanted.end)};
      along(block, axis_) = shared;
      if (shared.size() > 0)
        found.push_back({part.get(), shifted(block, axis_, -begin), shared.begin - wanted.begin});
      begin = end;
    }
    return found;
  }

  std::vector<TensorPtr> parts_;
  Axis axis_;
};

class Edited final : public Tensor {
 public:
  Edited(const TensorPtr& source, BlockEdit edit)
      : Tensor({source->origin(), source->shape(), DType::F32}), source_(source), edit_(std::move(edit)) {}

  void read(const Block& block, const Matrix& out) const override {
    std::vector<float> values = source_->read_floats(block);
    edit_(block, values);
    convert_matrix(host_matrix(values.data(), DType::F32, out.rows, out.cols), out, origin());
  }

 private:
  TensorPtr source_;
  BlockEdit edit_;
};

}  // namespace

TensorPtr sliced(const TensorPtr& tensor, Axis axis, Range range, const std::string& label) {
  return std::make_shared<Sliced>(tensor, axis, range, label);
}

TensorPtr transposed(const TensorPtr& tensor) { return std::make_shared<Transposed>(tensor); }

TensorPtr joined(const std::vector<TensorPtr>& parts, Axis axis) {
  if (parts.size() == 1) return parts.front();
  int64_t size = 0;
  for (const TensorPtr& part : parts) size += length(*part, axis);
  return std::make_shared<Joined>(parts, axis, size);
}

TensorPtr edited(const TensorPtr& tensor, BlockEdit edit) {
  return std::make_shared<Edited>(tensor, std::move(edit));
}

}  // namespace lockstep
