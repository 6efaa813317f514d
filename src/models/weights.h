#pragma once

#include <string>
#include <vector>

#include "backend/ops.h"
#include "checkpoint/tensor.h"

// How a model declares its weights. Loading, validation, conversion, the memory plan and random
// initialisation all work from these declarations.
namespace lockstep {

// How --quantize int4 treats a matrix. An error in a weight counts by the size of the input that it meets,
// and other matrices, named here by Source::name(), hint at those sizes.
struct Int4Rule {
  bool keeps_8_bits = false;
  // It reads the same inputs as this matrix, which training has given small columns for the large inputs.
  std::string reads_like;
  // Input i is made from row i of these, and so grows with the product of those rows' lengths.
  std::vector<std::string> fed_by;
  // Optional: the norm before those, whose weight plus `norm_offset` scales their columns.
  std::string norm;
  float norm_offset = 0;
};

// A vector, or a matrix [outputs, inputs], over all ranks, and where Hugging Face stores it. One with no
// `tensor` is a bias that the model lacks, and counts as zeros.
struct Source {
  std::string tensor;
  Shape shape;              // Of the stored tensor.
  bool transposed = false;  // It is stored [inputs, outputs].

  // For a tensor that holds several matrices, such as q, k and v: this one is `rows` rows from `first` on,
  // which lie in runs of `run` rows that begin every `period` rows.
  struct Part {
    std::string name;
    int64_t first = 0;
    int64_t rows = 0;
    int64_t run = 0;
    int64_t period = 0;
  } part;

  // The model uses (stored value + offset) * factor. For fp32 weights only; shards keep the stored value.
  float offset = 0;
  float factor = 1;
  Int4Rule int4;

  bool absent() const { return tensor.empty(); }
  std::string name() const { return part.name.empty() ? tensor : tensor + ":" + part.name; }
  int64_t rows() const;
  int64_t cols() const;
};

// The rows of a fused tensor that make this part of it; all of them, if the part has no name.
TensorPtr rows_of_part(const TensorPtr& tensor, const Source::Part& part);

// A weight with its bias: a linear layer, a convolution or a norm.
struct Affine {
  Source weight;
  Source bias;

  // `module` is the name that ".weight" and ".bias" follow. shape[0] counts the outputs.
  static Affine of(const std::string& module, const Shape& shape, bool has_bias);
  Affine stored_transposed() const;
  Affine part(const std::string& name, int64_t first, int64_t rows) const;
  Affine part(const Source::Part& part) const;
};

// The share of a Source that one rank holds.
struct Segment {
  Source source;
  Block block;
  // The Builder sets these two. The first is the source's own, or else what it is rounded to on loading.
  StoredQuantization quantization;
  bool is_rounded = false;

  bool is_rounded_by_device() const { return is_rounded && quantization.format == kFp8ByRow; }
};
using Segments = std::vector<Segment>;

Segment whole(const Source& source);
Segment split_rows(const Source& source, Range rows);
Segment split_cols(const Source& source, Range cols);

// Row ranges of several layers that become one matrix and one bias.
struct Fused {
  Segments weights;
  Segments biases;

  void add(const Affine& layer, Range rows);
};

enum class Join {
  Stack,       // Each segment's rows follow the last's.
  Interleave,  // Two segments' rows alternate.
  SideBySide,  // Each segment's columns follow the last's.
  Sum,         // For fp32 weights only.
};

// How an fp32 weight differs from what is stored.
struct FloatForm {
  Join join = Join::Stack;
  bool transposed = false;
  bool negative_exp = false;  // Each x becomes -exp(x).
  // For the keys' bias (see AttentionShare::declare_input): in these rows, each head's dimensions
  // from `first_dim` on become zero.
  struct {
    Range rows;
    int64_t head_dim = 1;
    int64_t first_dim = 0;
  } zeroed;
  // Random weights, as presets have, are drawn from center ± spread and then changed as above.
  float random_center = 0;
  float random_spread = 0.02F;
};
inline constexpr FloatForm kScaleForm{.random_center = 1};

// Which of a model's matrices --quantize applies to, and in what form.
enum class MatrixRole {
  Layer,
  Expert,     // As Layer, but a step uses only some of these.
  Sensitive,  // Small, and always held unquantized.
  Embedding,
  TiedHead,  // Also the embedding.
  Head,
};

// By Source::name(), for the matrices that a checkpoint holds quantized.
using StoredQuantizations = std::map<std::string, StoredQuantization>;

// One buffer of one rank: a packed matrix, or dense fp32 values.
struct Weight {
  Segments segments;
  Join join = Join::Stack;
  std::optional<FloatForm> floats;
  MatrixShape shape;          // Of the joined segments.
  std::byte* data = nullptr;  // On the device; null while only planning.
  MatrixRole role = MatrixRole::Layer;
  // As in PackedMatrix, or empty; and their places on the device. With an order, `shape` counts its columns.
  std::vector<int32_t> input_order;
  std::vector<float> input_scales;
  std::byte* input_order_data = nullptr;
  std::byte* input_scales_data = nullptr;
};

MatrixShape joined_shape(const Segments& segments, Join join);

}  // namespace lockstep
