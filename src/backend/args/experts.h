#pragma once

#include "backend/args/dense.h"

// The arguments of the two ops of a mixture of experts. ops.h has the conventions.
namespace lockstep {

inline constexpr int64_t kMaxExperts = 1024;
inline constexpr int64_t kMaxChosenExperts = 32;

struct ExpertChoice {
  int32_t expert = 0;
  float weight = 0;
};

// What route() decides and mix_experts() follows. It never leaves the device.
struct Routing {
  int64_t experts = 0;
  int64_t chosen = 0;  // For each row.
  // [rows, chosen]. A row's experts differ, and ascend. That holds even where its scores are NaN.
  ExpertChoice* choices = nullptr;
  float* shared_weights = nullptr;  // Optional, [rows]: the weight of a shared expert.
};

// All in fp32, for each row: scores = softmax(in * weight^T + bias), or the sigmoid of each. The experts with
// the highest scores are chosen, and of equal ones the lower index. Under softmax it is the logits that are
// compared. An expert's weight is its score, perhaps over the sum of the chosen ones' + 1e-20, times `scale`.
struct RouteArgs {
  Matrix in;
  // [experts, in.cols]. For routing.shared_weights there is one more row, and they are the sigmoid of its
  // product.
  const float* weight = nullptr;
  const float* bias = nullptr;  // Optional, [experts].
  bool by_sigmoid = false;
  // These three are for by_sigmoid only. The first is optional, [experts], and is added to the scores for
  // choosing, but not for weighting. The experts form `groups` equal runs, each of at least two if there are
  // several, which rank by the sum of their two highest such values. Experts outside the best `chosen_groups`
  // are never chosen; those groups hold at least routing.chosen.
  const float* choice_bias = nullptr;
  int64_t groups = 1;
  int64_t chosen_groups = 1;
  bool normalizes = false;
  float scale = 1;
  Routing routing;
};

// A matrix of one shape for each expert.
struct ExpertMatrices {
  PackedMatrix first;           // Its input_order, if any, is [experts, shape.cols]. It has no input_scales.
  int64_t stride = 0;           // Bytes from one expert's data to the next one's; a multiple of 256.
  const float* bias = nullptr;  // Optional, [experts, shape.rows].

  constexpr PackedMatrix matrix_of(int64_t expert) const {
    return {first.data + expert * stride, first.shape,
            first.input_order != nullptr ? first.input_order + expert * first.shape.cols : nullptr};
  }
  constexpr const float* bias_of(int64_t expert) const {
    return bias != nullptr ? bias + expert * first.shape.rows : nullptr;
  }
};

// What a back end sizes its scratch memory for.
struct MixtureShape {
  int64_t experts = 0;
  int64_t chosen = 0;
  MatrixShape up;
  MatrixShape down;

  bool operator==(const MixtureShape&) const = default;
};

// out = the sum over a row's choices, in their order, of weight * down(activation(up(in))). Each product is
// as in LinearArgs, but kFp8ByRow too is multiplied by unrounded inputs. No choice is dropped, however many
// rows an expert has. The matrices of an expert without rows are not read.
struct MixExpertsArgs {
  Matrix in;
  Routing routing;
  ExpertMatrices up;
  Activation activation = Activation::None;
  float cap = 0;  // As LinearArgs::cap.
  ExpertMatrices down;
  // `out` holds a shared expert's result, with which the sum starts: times routing.shared_weights, if any.
  bool adds_to_out = false;
  bool reduce = false;  // As in LinearArgs.
  Matrix out;           // Activation dtype. Does not overlap `in`.

  int64_t hidden_cols() const { return up.first.shape.rows / (is_gate(activation) ? 2 : 1); }
  MixtureShape shape() const { return {routing.experts, routing.chosen, up.first.shape, down.first.shape}; }
};

}  // namespace lockstep
