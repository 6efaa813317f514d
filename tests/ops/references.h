#pragma once

#include "ops/problem.h"

// Each op of backend/ops.h, written plainly in double precision over seeded inputs. The slack of each result
// follows from the roundings that the contract allows and the number of terms summed.
namespace lockstep::test {

// Which part of a problem that is split over ranks to make.
struct Share {
  int rank = 0;
  int ranks = 1;
};

struct EmbedSpec {
  int64_t vocab = 0;
  int64_t width = 0;
  QuantFormat format;
  bool fp32_out = false;
  Share share;
};
Problem embed_problem(const Target& target, const Lengths& lengths, const EmbedSpec& spec);

struct LinearSpec {
  int64_t outputs = 0;
  int64_t inputs = 0;  // On each rank.
  QuantFormat format;
  bool bias = false;
  Activation activation = Activation::None;
  int64_t activation_from = 0;
  bool fp32_out = false;
  bool reduce = false;  // One more column then rides along.
  Share share;
  float cap = 1.5F;
  int64_t ordered_cols =
      0;  // If above 0, the weights have this many columns, and the inputs are shuffled among them.
  bool input_scales = false;
  bool device_rounds = false;  // As in Weights.
};
Problem linear_problem(const Target& target, const Lengths& lengths, const LinearSpec& spec);

struct AddNormSpec {
  int64_t width = 0;
  NormKind kind = NormKind::Layer;
  bool biases = false;
  bool fp32_delta = false;
  bool first = false;
  bool positions = false;
  int64_t deferred_width = 0;
  double mean = 0;  // Of the residual.
  float multiplier = 1;
  bool fp32_out = false;
  bool no_norm = false;
  bool replaces_residual = false;
};
Problem add_norm_problem(const Target& target, const Lengths& lengths, const AddNormSpec& spec);

struct GroupNormSpec {
  int64_t width = 0;  // Over all ranks.
  int64_t group_width = 0;
  GroupNormScope scope = GroupNormScope::Local;
  bool weight = true;
  Share share;
};
Problem group_norm_problem(const Target& target, const Lengths& lengths, const GroupNormSpec& spec);

struct AttentionSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t rotary_dim = 0;
  RotaryPairs pairs = RotaryPairs::Adjacent;
  std::optional<KvType> kv_type;  // As the back end was made with.
  double sharpness = 4;           // The scale is this over sqrt(head_dim).
  int shared_prefix = 0;
  int64_t window = 0;
  float score_cap = 0;
  bool key_bias = false;
  bool long_table = false;  // The long sequences rotate otherwise.
};
Problem attention_problem(const Target& target, const Lengths& lengths, const AttentionSpec& spec);

struct ConvSpec {
  int64_t channels = 0;
  int64_t taps = 0;
  bool bias = true;
};
Problem conv_problem(const Target& target, const Lengths& lengths, const ConvSpec& spec);

struct SelectiveScanSpec {
  int64_t channels = 0;
  int64_t state_size = 0;
  int64_t dt_rank = 0;
};
Problem selective_scan_problem(const Target& target, const Lengths& lengths, const SelectiveScanSpec& spec);

struct SsdScanSpec {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t state_size = 0;
  int64_t heads_per_group = 0;
  int64_t head_offset = 0;
  bool clamp = false;
};
Problem ssd_scan_problem(const Target& target, const Lengths& lengths, const SsdScanSpec& spec);

}  // namespace lockstep::test
