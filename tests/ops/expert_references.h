#pragma once

#include "ops/references.h"

// The references for route and mix_experts, as references.h has the other ops'.
namespace lockstep::test {

struct RouteSpec {
  int64_t experts = 0;
  int64_t chosen = 0;
  int64_t inputs = 40;
  bool bias = false;
  bool by_sigmoid = false;
  bool choice_bias = false;
  int64_t groups = 1;
  int64_t chosen_groups = 1;
  bool normalizes = false;
  float scale = 1;
  bool shared = false;
};

// A router's parameters, drawn at random. A test may then change them.
struct Router {
  explicit Router(const RouteSpec& spec);

  // [rows, experts + 1]: the weight of each chosen expert and then the shared one's, with NaN for all others.
  Expected expected(const Values& in) const;
  // The same from a back end, which takes `step_rows` at a time. Throws if a row's experts do not ascend.
  Values found(const Target& target, const Values& in, int64_t step_rows,
               Layout layout = Layout::Aligned) const;

  RouteSpec spec;
  Values weight;
  Values bias;
  Values choice_bias;
};

struct MixSpec {
  int64_t experts = 0;
  int64_t chosen = 0;
  int64_t width = 0;
  int64_t hidden = 0;  // On each rank.
  QuantFormat format;
  Activation activation = Activation::SiluGate;
  bool biases = false;
  bool adds_to_out = false;
  bool shared_weights = false;
  bool ordered = false;  // Each expert takes the inputs of both products in an order of its own.
  // If above 0, rows choose among only so many experts. The matrices of any expert without rows hold NaN.
  int64_t popular = 0;
  int64_t nan_row = -1;  // Its inputs and its scores.
  bool reduce = false;
  Share share;
};
// An operand holds each row's scores, which a route() passes on. So a replayed step meets new choices.
Problem mix_problem(const Target& target, const Lengths& lengths, const MixSpec& spec);

}  // namespace lockstep::test
