#pragma once

#include "backend/cpu/kernels/math.h"

namespace lockstep::cpu::LOCKSTEP_PATH {

// Sums of exponentials move to double precision this often, or one large term would swallow many small ones.
inline constexpr int64_t kSumBlock = 32 * kLanes;

LOCKSTEP_INLINE Floats load_logits(const float* from, int64_t count) {
  return keep_up_to(load_up_to(from, count), count, -kInfinity);
}

inline LogitSummary summarize(const float* logits, int64_t count) {
  const float max = largest(logits, count);
  double total = 0;
  for (int64_t first = 0; first < count; first += kSumBlock) {
    Floats sum = {};
    for (int64_t i = first; i < std::min(count, first + kSumBlock); i += kLanes) {
      const Floats x = load_up_to(logits + i, count - i);
      sum += keep_up_to(mul_add(x, Floats{}, exp(x - max)), count - i, 0);  // An infinity times 0 is NaN.
    }
    total += sum_of_lanes(sum);
  }
  return {max, static_cast<float>(total)};
}

inline float mass_at_least(const float* values, int64_t count, float max, float floor) {
  double total = 0;
  for (int64_t first = 0; first < count; first += kSumBlock) {
    Floats sum = {};
    for (int64_t i = first; i < std::min(count, first + kSumBlock); i += kLanes) {
      const Floats x = load_logits(values + i, count - i);
      sum += x >= floor ? exp(x - max) : Floats{};
    }
    total += sum_of_lanes(sum);
  }
  return static_cast<float>(total);
}

inline int64_t find_at_least(const float* values, int64_t from, int64_t count, float floor) {
  for (int64_t i = from; i < count; i += kLanes) {
    const uint32_t found = lanes_at_least(load_logits(values + i, count - i), splat(floor));
    if (found != 0) return i + __builtin_ctz(found);
  }
  return count;
}

inline void divide(float* values, int64_t count, float divisor) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store_up_to(values + i, load_up_to(values + i, count - i) / divisor, count - i);
  }
}

inline constexpr int64_t kDrawBlock = 2 * kLanes;

template <int... Lane>
LOCKSTEP_INLINE void interleave(Longs a, Longs b, Words (&out)[2], std::integer_sequence<int, Lane...>) {
  constexpr int kCount = sizeof...(Lane);
  out[0] = as<Words>(__builtin_shufflevector(a, b, (Lane / 2 + Lane % 2 * kCount)...));
  out[1] = as<Words>(__builtin_shufflevector(a, b, (Lane / 2 + Lane % 2 * kCount + kCount / 2)...));
}

// token_bits() for the kDrawBlock tokens from `first`, a multiple of 4. Each 64-bit lane works on one quad.
LOCKSTEP_INLINE void block_bits(const SampleRequest& request, int64_t first, Words (&bits)[2]) {
  const Longs zero = {};
  Longs counter[4] = {(as<Longs>(lane_numbers()) >> 33) + static_cast<uint64_t>(first / 4),
                      zero + request.position, zero + request.sample, zero};
  auto key_low = static_cast<uint32_t>(request.seed);
  auto key_high = static_cast<uint32_t>(request.seed >> 32);
  LOCKSTEP_UNROLL
  for (int round = 0; round < 10; ++round, key_low += 0x9E3779B9U, key_high += 0xBB67AE85U) {
    const Longs a = multiply_low_words(counter[0], zero + 0xD2511F53U);
    const Longs b = multiply_low_words(counter[2], zero + 0xCD9E8D57U);
    counter[0] = b >> 32 ^ counter[1] ^ key_low;
    counter[1] = b;
    counter[2] = a >> 32 ^ counter[3] ^ key_high;
    counter[3] = a;
  }
  interleave((counter[0] & UINT32_MAX) | counter[1] << 32, (counter[2] & UINT32_MAX) | counter[3] << 32, bits,
             std::make_integer_sequence<int, kLanes / 2>{});
}

// As gumbel(u) <= -ln(1 - u), a token can beat the best key so far only if 1 - u <= exp(z - key). That test
// runs on vectors, and the few tokens that pass it get their exact key.
inline Draw draw(const float* z, Range tokens, float floor, const SampleRequest& request) {
  Draw best = {.token = -1, .key = -kInfinity};
  for (int64_t first = tokens.begin / 4 * 4; first < tokens.end; first += kDrawBlock) {
    float edge[kDrawBlock];
    const float* block = edge;
    if (first >= tokens.begin && first + kDrawBlock <= tokens.end) {
      block = z + (first - tokens.begin);
    } else {
      for (int64_t token = first; token < first + kDrawBlock; ++token) {
        edge[token - first] =
            token >= tokens.begin && token < tokens.end ? z[token - tokens.begin] : -kInfinity;
      }
    }
    const Floats values[2] = {load(block), load(block + kLanes)};
    const uint32_t kept[2] = {lanes_at_least(values[0], splat(floor)),
                              lanes_at_least(values[1], splat(floor))};
    if ((kept[0] | kept[1]) == 0) continue;
    Words bits[2];
    block_bits(request, first, bits);
    for (int v = 0; v < 2; ++v) {
      const Floats rest = (__builtin_convertvector(as<Ints>(~bits[v] >> 9), Floats) + 0.5F) * 0x1p-23F;
      const Floats bound = exp(values[v] - best.key) * 1.01F;  // With room for rounding.
      for (uint32_t lanes = kept[v] & lanes_at_least(bound, rest); lanes != 0; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        const float key = block[v * kLanes + lane] + gumbel(bits[v][lane]);
        if (key > best.key) best = {static_cast<int32_t>(first + v * kLanes + lane), key};
      }
    }
  }
  return best;
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
