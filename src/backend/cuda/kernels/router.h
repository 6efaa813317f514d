#pragma once

#include "backend/cuda/kernels/arithmetic.h"
#include "backend/cuda/kernels/routing.h"
#include "backend/cuda/kernels/vectors.h"

// The two kernels of route_rows(), for routing.cu alone.
namespace lockstep::cuda::router {

struct Params {
  RouteArgs args;
  int weight_rows;
  Matrix logits;
  int warps_across = 1;  // How many of a block's warps take the same rows, each with other experts.
};

inline constexpr int kMostLogitWarps = 8;

// Sums each of kCount values over the warp, with the bits of team_sum(). Lanes give away half of their values
// at each level, which takes about one shuffle for each value rather than five. Returns the index of the sum
// that this lane has in values[0]; the next kCount / kWarp - 1 follow it.
template <int kCount, int kOffset = kWarp / 2>
__device__ __forceinline__ int sum_and_deal(float* values) {
  if constexpr (kOffset == 0) {
    return 0;
  } else if constexpr (kCount == 1) {
    values[0] = team_sum(values[0], 2 * kOffset);
    return 0;
  } else {
    constexpr int kHalf = kCount / 2;
    const bool upper = (lane_id() & kOffset) != 0;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float low = values[i];
      const float high = values[i + kHalf];
      values[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kOffset);
    }
    return (upper ? kHalf : 0) + sum_and_deal<kHalf, kOffset / 2>(values);
  }
}

// A warp takes kExperts rows of the weights and kRows of the input, and its lanes take vectors of columns in
// turn. So a logit has the same bits whatever those two numbers are. The warps of a block share loads in L1.
template <int kExperts, int kRows>
__global__ void __launch_bounds__(kMostLogitWarps* kWarp) logits_kernel(const Params p) {
  constexpr int kCount = kExperts * kRows;
  constexpr int kAhead = kExperts == 1 ? 4 : 1;
  const Matrix& in = p.args.in;
  const int cols = static_cast<int>(in.cols);
  const int rows = static_cast<int>(in.rows);
  const int first_expert =
      (static_cast<int>(blockIdx.y) * p.warps_across + warp_id() % p.warps_across) * kExperts;
  const int first_row =
      (static_cast<int>(blockIdx.x) * (thread_count() / kWarp) + warp_id()) / p.warps_across * kRows;
  // Rows past the end of either matrix repeat its last, and are dropped below.
  const auto weights_at = [&](int e, int col) {
    return p.args.weight + (min(first_expert + e, p.weight_rows - 1) * cols + col);
  };
  if constexpr (kExperts == 1) {
    constexpr int kLineFloats = 32;
    for (int col = thread_id() * kLineFloats; col < cols; col += thread_count() * kLineFloats)
      ptx::prefetch_l2(weights_at(0, col));
  }
  await_inputs();
  if (first_row >= rows || first_expert >= p.weight_rows) return;

  float sums[kCount] = {};
#pragma unroll 1
  for (int first = lane_id() * kVector; first < cols; first += kAhead * kWarp * kVector) {
    Floats weights[kAhead][kExperts];
    Fetched inputs[kAhead][kRows];
#pragma unroll
    for (int a = 0; a < kAhead; ++a) {
      const int col = first + a * kWarp * kVector;
      if (col >= cols) break;
#pragma unroll
      for (int e = 0; e < kExperts; ++e) weights[a][e] = load8(weights_at(e, col), cols - col);
#pragma unroll
      for (int r = 0; r < kRows; ++r) inputs[a][r] = fetch8(in, min(first_row + r, rows - 1), col);
    }
#pragma unroll
    for (int a = 0; a < kAhead; ++a) {
      const int col = first + a * kWarp * kVector;
      if (col >= cols) break;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const Floats x = inputs[a][r].floats();
#pragma unroll
        for (int e = 0; e < kExperts; ++e) {
#pragma unroll
          for (int i = 0; i < kVector; ++i)
            sums[r * kExperts + e] = fmaf(weights[a][e][i], x[i], sums[r * kExperts + e]);
        }
      }
    }
  }

  const int dealt = sum_and_deal<kCount>(sums);
  static_assert(kCount == 1 || kCount % kWarp == 0);
  if (kCount == 1 && lane_id() > 0) return;
#pragma unroll
  for (int i = 0; i < (kCount + kWarp - 1) / kWarp; ++i) {
    const int row = first_row + (dealt + i) / kExperts;
    const int expert = first_expert + (dealt + i) % kExperts;
    if (row >= rows || expert >= p.weight_rows) continue;
    const bool biased = p.args.bias != nullptr && expert < p.args.routing.experts;
    *element<float>(p.logits, row, expert) = biased ? sums[i] + p.args.bias[expert] : sums[i];
  }
}

// Keys rank as their values do, and all above kTakenKey. NaN is the highest, so that it reaches the result.
inline constexpr uint32_t kTakenKey = 0;
__device__ __forceinline__ uint32_t key_of(float value) {
  if (value != value) return ~0U;
  const uint32_t bits = __float_as_uint(value == 0 ? 0.0F : value);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Gives the lowest value to the experts outside the best groups.
__device__ __forceinline__ void keep_best_groups(const RouteArgs& args, float* values, uint32_t* group_keys) {
  const int groups = static_cast<int>(args.groups);
  const int size = static_cast<int>(args.routing.experts) / groups;
  __syncwarp();
  for (int group = lane_id(); group < groups; group += kWarp) {
    float best = -kInfinity;
    float second = -kInfinity;
    for (int i = 0; i < size; ++i) {
      const float value = values[group * size + i];
      second = fmaxf(second, fminf(best, value));
      best = fmaxf(best, value);
    }
    group_keys[group] = key_of(best + second);
  }
  __syncwarp();
  for (int group = lane_id(); group < groups; group += kWarp) {
    int ahead = 0;
    for (int other = 0; other < groups; ++other) {
      const bool wins_tie = other < group && group_keys[other] == group_keys[group];
      ahead += group_keys[other] > group_keys[group] || wins_tie ? 1 : 0;
    }
    for (int i = 0; ahead >= args.chosen_groups && i < size; ++i) values[group * size + i] = -kInfinity;
  }
  __syncwarp();
}

// Returns to lane i the expert with the i-th highest key. Lane l alone touches keys l, l + kWarp and so on.
__device__ __forceinline__ int take_highest(uint32_t* keys, int experts, int chosen) {
  int mine = 0;
  for (int round = 0; round < chosen; ++round) {
    uint32_t best = kTakenKey;
    int expert = 0;
    for (int e = lane_id(); e < experts; e += kWarp) {
      if (keys[e] <= best) continue;
      best = keys[e];
      expert = e;
    }
#pragma unroll
    for (int offset = kWarp / 2; offset > 0; offset /= 2) {
      const uint32_t other_key = __shfl_xor_sync(kAllLanes, best, offset);
      const int other = __shfl_xor_sync(kAllLanes, expert, offset);
      if (other_key < best || (other_key == best && other > expert)) continue;
      best = other_key;
      expert = other;
    }
    if (lane_id() == expert % kWarp) keys[expert] = kTakenKey;
    if (lane_id() == round) mine = expert;
  }
  return mine;
}

constexpr int64_t choice_shared_bytes(const RouteArgs& args) {
  return (2 * args.routing.experts + args.groups) * 4;
}

// One warp for each row.
__global__ void __launch_bounds__(kWarp) choose_kernel(const Params p) {
  static_assert(kMaxChosenExperts <= kWarp);
  await_inputs();
  const RouteArgs& args = p.args;
  const int experts = static_cast<int>(args.routing.experts);
  const int chosen = static_cast<int>(args.routing.chosen);
  const float* logits = element<float>(p.logits, blockIdx.x, 0);
  auto* values = reinterpret_cast<float*>(dynamic_shared());
  auto* keys = reinterpret_cast<uint32_t*>(values + experts);

  float largest = -kInfinity;
#pragma unroll 4
  for (int e = lane_id(); e < experts; e += kWarp) {
    const float logit = logits[e];
    const float nudge = args.by_sigmoid && args.choice_bias != nullptr ? args.choice_bias[e] : 0;
    values[e] = args.by_sigmoid ? sigmoid(logit) + nudge : logit;
    largest = fmaxf(largest, logit);
  }
  if (args.by_sigmoid && args.chosen_groups < args.groups) keep_best_groups(args, values, keys + experts);
  for (int e = lane_id(); e < experts; e += kWarp) keys[e] = key_of(values[e]);
  const int expert = take_highest(keys, experts, chosen);

  float weight = 0;
  if (args.by_sigmoid) {
    weight = sigmoid(logits[expert]);
  } else {
    largest = team_max(largest);
    float sum = 0;
    for (int e = lane_id(); e < experts; e += kWarp) sum += expf(values[e] - largest);
    weight = expf(logits[expert] - largest) / team_sum(sum);
  }
  const bool held = lane_id() < chosen;
  if (args.normalizes) weight /= team_sum(held ? weight : 0, team_size(chosen, 1)) + 1e-20F;
  int place = 0;
  for (int lane = 0; lane < chosen; ++lane) place += __shfl_sync(kAllLanes, expert, lane) < expert ? 1 : 0;
  if (held) args.routing.choices[int64_t{blockIdx.x} * chosen + place] = {expert, weight * args.scale};
  if (lane_id() == 0 && args.routing.shared_weights != nullptr)
    args.routing.shared_weights[blockIdx.x] = sigmoid(logits[experts]);
}

}  // namespace lockstep::cuda::router
