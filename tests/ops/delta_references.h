#pragma once

#include "ops/problem.h"

// The ops that a gated delta net adds, in the manner of references.h.
namespace lockstep::test {

enum class DeltaKeys {
  Random,
  NearlyEqual,  // A head's queries and keys all point almost the same way.
  Repeated,     // They are three vectors, drawn again and again.
  AnyLength,    // From zero to the largest that fp16 holds.
};

enum class DeltaDecay {
  Slow,
  None,
  Strong,  // Nothing outlasts a token, and some heads' exponents are past fp32's range.
  Sudden,  // Slow, but a few tokens wipe the state.
};

struct DeltaScanSpec {
  int64_t key_heads = 0;
  int64_t heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  DeltaKeys keys = DeltaKeys::Random;
  DeltaDecay decay = DeltaDecay::Slow;
  double mean_beta = 0;  // Before the sigmoid.
  double largest_value = 1;
};
Problem delta_scan_problem(const Target& target, const Lengths& lengths, const DeltaScanSpec& spec);

Problem gate_problem(const Target& target, const Lengths& lengths, int64_t width, bool by_silu);

}  // namespace lockstep::test
