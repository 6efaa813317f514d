#include "models/builder.h"

#include <algorithm>

#include "core/error.h"
#include "models/matrix_form.h"

namespace lockstep {

Builder::Builder(const Backend* backend, const ModelLayout& layout, const StoredQuantizations& stored,
                 Arenas& arenas)
    : backend_(backend), layout_(layout), stored_(stored), arenas_(arenas) {
  needs_.workload.limits = layout.limits;
}

DType Builder::activation_dtype() const {
  return backend_ != nullptr ? backend_->info().activation_dtype : DType::F32;
}

Weight Builder::formed(Segments segments, Join join, MatrixRole role, Quantization asked) const {
  for (Segment& segment : segments) {
    choose_quantization(segment, role, asked, stored_);
    if (segment.is_rounded_by_device() && backend_ != nullptr && !backend_->info().capabilities.rounds_to_fp8)
      fail("rounding weights to fp8 needs a GPU; on the CPU, --quantize takes int8 or int4");
  }
  Weight weight{.segments = std::move(segments), .join = join, .role = role};
  choose_form(weight);
  return weight;
}

int64_t Builder::packed_bytes(const MatrixShape& shape) const {
  return backend_ != nullptr ? backend_->memory().packed_bytes(shape) : 0;
}

PackedMatrix Builder::matrix(Segments segments, Join join, MatrixRole role, bool may_quantize) {
  Weight& weight = weights_.emplace_back(
      formed(std::move(segments), join, role, may_quantize ? layout_.quantization : Quantization::None));
  const MatrixShape& shape = weight.shape;
  if (role == MatrixRole::Head || role == MatrixRole::TiedHead) {
    needs_.head_gemm = shape;
  } else if (role != MatrixRole::Embedding) {
    needs_.layer_gemms.push_back(shape);
  }
  std::vector<MatrixShape>& gemms = needs_.workload.gemms;
  if (role != MatrixRole::Embedding && std::find(gemms.begin(), gemms.end(), shape) == gemms.end()) {
    gemms.push_back(shape);
  }
  weight.data = arenas_.weights.take(packed_bytes(shape));
  if (!weight.input_order.empty())
    weight.input_order_data = arenas_.weights.take(shape.cols * sizeof(int32_t));
  if (!weight.input_scales.empty())
    weight.input_scales_data = arenas_.weights.take(shape.cols * sizeof(float));
  return {weight.data, shape, reinterpret_cast<const int32_t*>(weight.input_order_data),
          reinterpret_cast<const float*>(weight.input_scales_data)};
}

ExpertMatrices Builder::expert_matrices(std::vector<Segments> experts, Join join) {
  for (Segments& segments : experts)
    weights_.push_back(formed(std::move(segments), join, MatrixRole::Expert, layout_.quantization));
  const std::span weights = std::span(weights_).last(experts.size());
  choose_common_form(weights);
  const int64_t stride = round_up(packed_bytes(weights[0].shape), 256);
  const int64_t order_bytes = std::ssize(weights[0].input_order) * sizeof(int32_t);
  std::byte* const data = arenas_.weights.take(std::ssize(weights) * stride);
  std::byte* const orders = arenas_.weights.take(std::ssize(weights) * order_bytes);
  for (int64_t expert = 0; data != nullptr && expert < std::ssize(weights); ++expert) {
    weights[expert].data = data + expert * stride;
    weights[expert].input_order_data = orders + expert * order_bytes;
  }
  return {{data, weights[0].shape, reinterpret_cast<const int32_t*>(orders)}, stride};
}

void Builder::note_mixture(const MixtureShape& mixture) {
  needs_.layer_mixtures.push_back(mixture);
  std::vector<MixtureShape>& known = needs_.workload.mixtures;
  if (std::ranges::count(known, mixture) == 0) known.push_back(mixture);
}

Segment Builder::as_in_a_layer(Segment segment) const {
  choose_quantization(segment, MatrixRole::Layer, layout_.quantization, stored_);
  return segment;
}

std::vector<Fused> Builder::cut_by_quantization(const Fused& rows) const {
  std::vector<Fused> runs;
  for (size_t i = 0; i < rows.weights.size(); ++i) {
    if (i == 0 || !stack_freely(as_in_a_layer(rows.weights[i - 1]), as_in_a_layer(rows.weights[i])))
      runs.emplace_back();
    runs.back().weights.push_back(rows.weights[i]);
    runs.back().biases.push_back(rows.biases[i]);
  }
  return runs;
}

int64_t Builder::input_group(const Source& source) const {
  return std::max(kChunkCols, as_in_a_layer(whole(source)).quantization.format.group);
}

const float* Builder::floats(Segments segments, const FloatForm& form) {
  if (std::all_of(segments.begin(), segments.end(), [](const Segment& s) { return s.source.absent(); })) {
    return nullptr;
  }
  const MatrixShape shape = joined_shape(segments, form.join);
  std::byte* data = arenas_.weights.take(shape.rows * shape.cols * size_of(DType::F32));
  weights_.push_back({std::move(segments), form.join, form, shape, data});
  return reinterpret_cast<const float*>(data);
}

const float* Builder::position_table(const PositionFormula& formula, int64_t positions) {
  const int64_t bytes = positions * floats_per_position(formula) * size_of(DType::F32);
  if (bytes == 0) return nullptr;
  auto table = std::ranges::find_if(position_tables_, [&](const PositionTable& known) {
    return known.formula == formula && known.positions == positions;
  });
  if (table == position_tables_.end())
    table = position_tables_.insert(table, {formula, positions, arenas_.weights.take(bytes)});
  return reinterpret_cast<const float*>(table->data);
}

Matrix Builder::scratch(Arena& arena, const std::string& name, DType dtype, int64_t cols) {
  const auto [entry, is_new] = scratch_.try_emplace({name, dtype, cols});
  if (is_new) entry->second = arena.take_matrix(dtype, layout_.limits.rows, cols);
  return entry->second;
}

Matrix Builder::activations(const std::string& name, int64_t cols) {
  return scratch(arenas_.scratch, name, activation_dtype(), cols);
}

Matrix Builder::fp32_activations(const std::string& name, int64_t cols) {
  return scratch(arenas_.scratch, name, DType::F32, cols);
}

Matrix Builder::collective(const std::string& name, DType dtype, int64_t cols) {
  return scratch(arenas_.collective, name, dtype, cols);
}

Matrix Builder::outputs(DType dtype, int64_t cols) {
  return arenas_.scratch.take_matrix(dtype, layout_.limits.outputs, cols);
}

CacheShare Builder::reserve(CacheKind kind, int64_t bytes) {
  const CacheShare share{kind, needs_.block_bytes[kind]};
  needs_.block_bytes[kind] += bytes;
  return share;
}

CacheShare Builder::reserve_pages(CacheKind kind, int64_t kv_heads, int64_t head_dim) {
  needs_.workload.head_dim = std::max(needs_.workload.head_dim, head_dim);
  return reserve(kind, backend_ != nullptr ? backend_->memory().page_bytes(kv_heads, head_dim) : 0);
}

ModelNeeds Builder::needs() const {
  ModelNeeds needs = needs_;
  needs.weight_bytes = arenas_.weights.used_bytes();
  needs.scratch_bytes = arenas_.scratch.used_bytes() + arenas_.collective.used_bytes();
  return needs;
}

}  // namespace lockstep
