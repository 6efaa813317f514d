#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/matrix.h"
#include "core/quantize.h"
#include "core/units.h"

// Tensors that stay on disk until a block of one is read. None of this is safe to share between threads.
namespace lockstep {

using Shape = std::vector<int64_t>;

std::string shape_text(const Shape& shape);  // "[3, 4]"
// Unset if a size is negative, or the count is beyond any file.
std::optional<int64_t> element_count(const Shape& shape);

// A file, or a member of an archive.
class Bytes {
 public:
  virtual ~Bytes() = default;

  virtual int64_t size() const = 0;
  virtual void read(int64_t offset, void* data, int64_t bytes) const = 0;

  std::string head(int64_t most) const;  // The first bytes.
};
using BytesPtr = std::shared_ptr<const Bytes>;

BytesPtr file_bytes(const std::filesystem::path& path);
BytesPtr memory_bytes(std::string content);

struct Block {
  Range rows;
  Range cols;
};

// How a stored matrix is quantized.
struct StoredQuantization {
  QuantFormat format;
  // Optional, and then it replaces format.group: each column's group. GPTQ's desc_act scatters a group's
  // columns.
  std::shared_ptr<const std::vector<int32_t>> column_groups;
  // Optional: a weight is also multiplied by its column's.
  std::shared_ptr<const std::vector<float>> input_scales;
  // It is [outputs, inputs] even if the module's unquantized weight would be [inputs, outputs].
  bool rows_are_outputs = false;
  // Blocks of fewer rows are slow to read, because the rows do not lie one after another in the file.
  int64_t least_block_rows = 0;

  int64_t group_of(int64_t col) const {
    if (column_groups) return (*column_groups)[col];
    return format.group == 0 ? 0 : col / format.group;
  }
  Range groups_of(Range cols) const;  // From the lowest of their groups to the highest.
  // Sets column_groups, unless format.group says the same.
  void set_column_groups(std::vector<int32_t> groups);
};

// Read as a matrix: the first axis gives the rows and all others the columns, so a vector is one column.
class Tensor {
 public:
  struct Description {
    std::string origin;  // For messages: "<tensor> in <file>".
    Shape shape;
    DType dtype = DType::F32;
    // Why it cannot be read, if so. That is an error only once a model asks for it, since checkpoints also
    // hold masks and counters.
    std::string defect;
    StoredQuantization quantization;  // If it is quantized, `dtype` is that of the model it was made from.
  };

  explicit Tensor(Description description) : description_(std::move(description)) {}
  virtual ~Tensor() = default;

  const std::string& origin() const { return description_.origin; }
  const Shape& shape() const { return description_.shape; }
  DType dtype() const { return description_.dtype; }
  const StoredQuantization& quantization() const { return description_.quantization; }
  bool is_quantized() const { return quantization().format.is_quantized(); }
  int64_t rows() const;
  int64_t cols() const;
  Block all() const { return {{0, rows()}, {0, cols()}}; }
  std::vector<Block> row_blocks() const;  // All of it, in whole rows, usually a megabyte of floats at a time.
  // Throws unless it is readable and has this shape.
  void expect_shape(const Shape& expected) const;

  // Converts the block to out.dtype, in host memory. A value too large for fp16 is an error.
  virtual void read(const Block& block, const Matrix& out) const = 0;
  // Only for a quantized tensor. `out` has the block's columns, and all of the tensor's groups. This fills
  // its rows from `first_row` on, with the scales and zero points of at least the block's groups.
  virtual void fill_levels(const Block& block, Levels& out, int64_t first_row) const;
  Levels read_levels(const Block& block) const;

  std::vector<float> read_floats(const Block& block) const;

  // Of a stack of experts as a file holds it: the tensor at `index` along the first axis.
  virtual std::shared_ptr<const Tensor> expert(int64_t index) const;

 protected:
  Description describe_expert(int64_t index) const;

 private:
  Description description_;
};
using TensorPtr = std::shared_ptr<const Tensor>;
using TensorMap = std::map<std::string, TensorPtr>;

// Throws if the name is taken.
void add_once(TensorMap& tensors, const std::string& name, const TensorPtr& tensor);

// Element (i, j, ...) is at byte offset + (i * strides[0] + j * strides[1] + ...) * size_of(dtype); no
// strides mean row-major. Throws if any element lies outside `bytes`.
TensorPtr stored_tensor(const Tensor::Description& description, const BytesPtr& bytes, int64_t offset,
                        Shape strides = {});
TensorPtr unreadable_tensor(const Tensor::Description& description);

// Copies between host matrices of one size, converting. Throws, naming `origin`, if fp16 overflows.
void convert_matrix(const Matrix& from, const Matrix& to, const std::string& origin);

// Throws, naming `origin`, if a host matrix holds NaN or infinity.
void require_finite(const Matrix& values, const std::string& origin);

// A dense view of `values`.
Matrix host_matrix(void* values, DType dtype, int64_t rows, int64_t cols);

}  // namespace lockstep
