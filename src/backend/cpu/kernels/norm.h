#pragma once

#include "backend/cpu/kernels/math.h"

namespace lockstep::cpu::LOCKSTEP_PATH {

inline float sum_of_squares_about(const float* values, int64_t count, float centre) {
  Floats sum = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats x = keep_up_to(load_up_to(values + i, count - i) - centre, count - i, 0);
    sum += x * x;
  }
  return sum_of_lanes(sum);
}

inline float sum_of_squares(const float* values, int64_t count) {
  return sum_of_squares_about(values, count, 0);
}

inline void rescale(float* values, int64_t count, float factor, const float* optional_weight) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats x = load_up_to(values + i, count - i) * factor;
    if (optional_weight != nullptr) x *= load_up_to(optional_weight + i, count - i);
    store_up_to(values + i, x, count - i);
  }
}

inline void gate(const GateArgs& args, Range rows) {
  const int64_t cols = args.x.cols;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* x = floats(args.x, row);
    const float* gates = floats(args.gate, row);
    for (int64_t i = 0; i < cols; i += kLanes) {
      const Floats gate = load_up_to(gates + i, cols - i);
      store_up_to(x + i, load_up_to(x + i, cols - i) * (args.by_silu ? silu(gate) : sigmoid(gate)), cols - i);
    }
  }
}

inline void add_norm(const Step& step, const AddNormArgs& shared_args, Range rows) {
  const AddNormArgs args = shared_args;  // A copy, which stores through float pointers cannot alias.
  const int64_t cols = args.residual.cols;
  const auto width = static_cast<float>(cols);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* delta = floats(args.delta, row);
    float* residual = floats(args.residual, row);
    float* out = floats(args.out, row);
    const float* position =
        args.position_table == nullptr ? nullptr : args.position_table + position_of(step, row) * cols;
    const float factor =
        args.deferred_width > 0
            ? 1 / std::sqrt(delta[cols] / static_cast<float>(args.deferred_width) + args.epsilon)
            : 1;
    const int64_t ahead = row + 1 < rows.end ? 1 : 0;  // The next row is often in another core's cache.
    Floats sum = {};
    Floats squares = {};
    for (int64_t i = 0; i < cols; i += kLanes) {
      prefetch(delta + i, ahead * args.delta.stride * 4);
      prefetch_to_write(residual + i, ahead * args.residual.stride * 4);
      prefetch_to_write(out + i);
      Floats x = load_up_to(delta + i, cols - i) * factor;
      if (args.bias != nullptr) x += load_up_to(args.bias + i, cols - i);
      x *= args.multiplier;
      if (position != nullptr) x += load_up_to(position + i, cols - i);
      if (!args.first) x += load_up_to(residual + i, cols - i);
      store_up_to(residual + i, x, cols - i);
      sum += x;
      squares += x * x;
    }
    if (args.weight == nullptr) {
      std::memcpy(out, residual, cols * sizeof(float));
      continue;
    }
    const bool centred = args.kind == NormKind::Layer;
    const float mean = centred ? sum_of_lanes(sum) / width : 0;
    const float spread = centred ? sum_of_squares_about(residual, cols, mean) : sum_of_lanes(squares);
    const float inverse = 1 / std::sqrt(spread / width + args.epsilon);
    for (int64_t i = 0; i < cols; i += kLanes) {
      Floats x =
          (load_up_to(residual + i, cols - i) - mean) * inverse * load_up_to(args.weight + i, cols - i);
      if (args.norm_bias != nullptr) x += load_up_to(args.norm_bias + i, cols - i);
      store_up_to(out + i, x, cols - i);
    }
    if (args.replaces_residual) std::memcpy(residual, out, cols * sizeof(float));
  }
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
