#include "models/matrix_form.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/rounding.h"

namespace lockstep {
namespace {

// Errors in the head go straight into the logits, so it never has fewer than 8 bits.
QuantFormat format_for(const Source& source, MatrixRole role, Quantization asked) {
  if (asked == Quantization::None || role == MatrixRole::Sensitive) return {};
  const bool in_a_layer = role == MatrixRole::Layer || role == MatrixRole::Expert;
  if (asked == Quantization::Fp8) return in_a_layer || role == MatrixRole::Head ? kFp8ByRow : QuantFormat{};
  return asked == Quantization::Int4 && in_a_layer && !source.int4.keeps_8_bits ? kOwnInt4 : kOwnInt8;
}

template <class Value>
bool same_lists(const std::shared_ptr<const std::vector<Value>>& a,
                const std::shared_ptr<const std::vector<Value>>& b) {
  return a == b || (a && b && *a == *b);
}

bool treat_inputs_alike(const StoredQuantization& a, const StoredQuantization& b) {
  return same_lists(a.column_groups, b.column_groups) && same_lists(a.input_scales, b.input_scales);
}

// The narrowest that holds the levels, scales and zero points of both. Its group is left to the caller.
QuantFormat common_format(const QuantFormat& a, const QuantFormat& b) {
  if (!a.is_quantized() || !b.is_quantized()) return {};
  if ((a.element == Quantization::Fp8) != (b.element == Quantization::Fp8)) return {};
  return {.element = a.element == b.element ? a.element : Quantization::Int8,
          .scale_type = a.scale_type == b.scale_type ? a.scale_type : DType::F32,
          .zero_points = a.zero_points || b.zero_points};
}

// Consecutive inputs of the matrix, which are columns `cols` of a source.
struct InputSpan {
  StoredQuantization quantization;
  Range cols;
};

// Rows that lie above each other share their inputs, and their groups are cut to the size that divides all.
std::vector<InputSpan> spans_of(const Weight& weight) {
  std::vector<InputSpan> spans;
  for (const Segment& segment : weight.segments) {
    if (spans.empty() || weight.join == Join::SideBySide)
      spans.push_back({segment.quantization, segment.block.cols});
    int64_t& group = spans.back().quantization.format.group;
    group = std::gcd(group, segment.quantization.format.group);
  }
  return spans;
}

// How many of the span's inputs are in each of quantization.groups_of(cols).
std::vector<int64_t> group_sizes(const InputSpan& span) {
  const auto& [quantization, cols] = span;
  const Range groups = quantization.groups_of(cols);
  std::vector<int64_t> sizes(groups.size());
  const int64_t size = quantization.column_groups       ? 1
                       : quantization.format.group == 0 ? cols.end
                                                        : quantization.format.group;
  for (int64_t col = cols.begin, next = 0; col < cols.end; col = next) {
    next = std::min(cols.end, (col / size + 1) * size);
    sizes[quantization.group_of(col) - groups.begin] += next - col;
  }
  return sizes;
}

// Sorts the inputs by group, and pads each group to whole chunks.
void order_inputs(Weight& weight, const std::vector<InputSpan>& spans) {
  const bool scaled = std::ranges::any_of(
      spans, [](const InputSpan& span) { return span.quantization.input_scales != nullptr; });
  int32_t input = 0;
  for (const InputSpan& span : spans) {
    const auto& [quantization, cols] = span;
    std::vector<int64_t> next_place = group_sizes(span);
    int64_t end = std::ssize(weight.input_order);
    for (int64_t& place : next_place) end += round_up(std::exchange(place, end), kChunkCols);
    weight.input_order.resize(end, -1);
    weight.input_scales.resize(scaled ? end : 0, 1);
    const int64_t first_group = quantization.groups_of(cols).begin;
    for (int64_t col = cols.begin; col < cols.end; ++col) {
      const int64_t place = next_place[quantization.group_of(col) - first_group]++;
      weight.input_order[place] = input++;
      if (quantization.input_scales) weight.input_scales[place] = (*quantization.input_scales)[col];
    }
  }
  weight.shape.cols = std::ssize(weight.input_order);
}

// A rank's share may begin within a group, and with desc_act it has a few inputs of every group. So the
// matrix gets the largest group that divides each of the sources', whose scales then repeat.
void choose_groups(Weight& weight) {
  const std::vector<InputSpan> spans = spans_of(weight);
  std::vector<int64_t> sizes;
  bool needs_order = false;
  for (const InputSpan& span : spans) {
    std::ranges::copy_if(group_sizes(span), std::back_inserter(sizes), [](int64_t size) { return size > 0; });
    const auto& groups = span.quantization.column_groups;
    needs_order =
        needs_order || span.quantization.input_scales ||
        (groups && !std::is_sorted(groups->begin() + span.cols.begin, groups->begin() + span.cols.end));
  }
  QuantFormat& format = weight.shape.format;
  format.group = 0;
  sizes.pop_back();  // The last may end anywhere.
  for (const int64_t size : sizes) {
    needs_order = needs_order || size % kChunkCols != 0;
    format.group = std::gcd(format.group, round_up(size, kChunkCols));
  }
  if (needs_order) order_inputs(weight, spans);
  if (format.group != 0) return;
  // A share that merely lies within one group must not be multiplied otherwise than on other rank counts.
  if (needs_order || spans.front().quantization.format.group != 0) {
    format.group = round_up(weight.shape.cols, kChunkCols);
  } else if (format.element == Quantization::Fp8) {
    format = kFp8ByRow;
  }
}

}  // namespace

// Rounding a weight again cannot bring back what it has lost. So a stored matrix stays unless fewer bits, or
// the other kind of number, are asked for. fp4 always stays: its models were trained in it.
void choose_quantization(Segment& segment, MatrixRole role, Quantization asked,
                         const StoredQuantizations& stored) {
  const auto found = stored.find(segment.source.name());
  segment.quantization = found != stored.end() ? found->second : StoredQuantization{};
  const Quantization has = segment.quantization.format.element;
  const QuantFormat wanted = format_for(segment.source, role, asked);
  segment.is_rounded = wanted.is_quantized() && wanted.element != has && has != Quantization::Fp4 &&
                       !(has == Quantization::Int4 && wanted == kOwnInt8);
  if (segment.is_rounded) segment.quantization = {wanted};
}

bool stack_freely(const Segment& a, const Segment& b) {
  return a.quantization.format.element == b.quantization.format.element &&
         treat_inputs_alike(a.quantization, b.quantization);
}

void choose_form(Weight& weight) {
  weight.shape = joined_shape(weight.segments, weight.join);
  if (weight.role == MatrixRole::Sensitive) return;
  const StoredQuantization& first = weight.segments.front().quantization;
  const bool is_table = weight.role == MatrixRole::Embedding || weight.role == MatrixRole::TiedHead;
  if (is_table && (first.column_groups || first.input_scales)) return;
  QuantFormat format = first.format;
  for (const Segment& segment : weight.segments) {
    if (segment.is_rounded_by_device()) {
      weight.shape.format = kFp8ByRow;
      return;
    }
    const bool fits = weight.join == Join::SideBySide || treat_inputs_alike(first, segment.quantization);
    format = fits ? common_format(format, segment.quantization.format) : QuantFormat{};
  }
  weight.shape.format = format;
  if (format.is_quantized()) choose_groups(weight);
}

void choose_common_form(std::span<Weight> experts) {
  const bool ordered = std::ranges::any_of(experts, [](const Weight& w) { return !w.input_order.empty(); });
  const MatrixShape first = experts[0].shape;
  QuantFormat format = first.format;
  for (const Weight& expert : experts) {
    const QuantFormat& own = expert.shape.format;
    if (expert.shape == first && expert.input_scales.empty()) continue;
    // Any other format holds its levels with smaller groups or more bits too.
    const bool may_widen = !ordered && own != kFp8ByRow && first.format != kFp8ByRow;
    const int64_t group = std::gcd(format.group, own.group);
    format = may_widen ? common_format(format, own) : QuantFormat{};
    if (format.is_quantized()) format.group = group;
  }
  for (Weight& expert : experts) {
    if (!format.is_quantized()) {
      expert.shape = joined_shape(expert.segments, expert.join);
      expert.input_order = {};
      expert.input_scales = {};
    } else if (ordered && expert.input_order.empty()) {
      expert.input_order.resize(expert.shape.cols);
      std::iota(expert.input_order.begin(), expert.input_order.end(), 0);
    }
    expert.shape.format = format;
  }
}

}  // namespace lockstep
