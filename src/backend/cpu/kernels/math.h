#pragma once

// Functions of whole vectors. The ends of arrays go through them too, so that an element's result does not
// depend on where it lies. All pass NaN on.
namespace lockstep::cpu::LOCKSTEP_PATH {

inline constexpr float kLog2E = 1.44269504F;
inline constexpr int64_t kCacheLine = 64;

// The first `count` floats, which may be none or more than fit, and then zeros.
LOCKSTEP_INLINE Floats load_up_to(const float* from, int64_t count) {
  return count >= kLanes ? load(from) : load_few(from, std::max<int64_t>(count, 0));
}
LOCKSTEP_INLINE void store_up_to(float* to, Floats v, int64_t count) {
  count >= kLanes ? store(to, v) : store_few(to, v, std::max<int64_t>(count, 0));
}
// The first `count` lanes of `v`, and then `filler`.
LOCKSTEP_INLINE Floats keep_up_to(Floats v, int64_t count, float filler) {
  if (count >= kLanes) return v;
  return lane_numbers() < static_cast<int32_t>(count) ? v : splat(filler);
}

// The address need not be valid.
LOCKSTEP_INLINE void prefetch(const void* base, int64_t offset_bytes = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(base) + offset_bytes));
}

// Takes the line from the other cores' caches too, so that a store to it need not wait.
LOCKSTEP_INLINE void prefetch_to_write(const void* base, int64_t offset_bytes = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(base) + offset_bytes), 1);
}

// For a stream that runs far ahead of its use, which in the first-level cache would push out what is in use.
LOCKSTEP_INLINE void prefetch_to_second_level(const void* base, int64_t offset_bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(base) + offset_bytes), 0, 2);
}

LOCKSTEP_INLINE void prefetch_range(const void* from, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) prefetch(from, offset);
}

LOCKSTEP_INLINE void prefetch_range_to_write(const void* from, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) prefetch_to_write(from, offset);
}

// Coefficients from the constant term up.
template <class... Higher>
LOCKSTEP_INLINE Floats polynomial(Floats x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return mul_add(polynomial(x, higher...), x, splat(constant));
  }
}

// Within 2 units in the last place.
LOCKSTEP_INLINE Floats exp2(Floats x) {
  Floats whole;
  const Floats fraction = split_exponent(x, whole);
  return apply_exponent(
      polynomial(fraction, 1.0F, 0.69314677F, 0.24022242F, 0.055509184F, 0.0096714366F, 0.0013183277F),
      whole);
}
LOCKSTEP_INLINE Floats exp(Floats x) { return exp2(x * kLog2E); }

LOCKSTEP_INLINE Floats silu(Floats x) { return x / (1.0F + exp2(x * -kLog2E)); }
LOCKSTEP_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp2(x * -kLog2E)); }

// max(x, 0) + ln(1 + e), with e = exp(-|x|). The logarithm is the series of 2 atanh(e / (2 + e)).
LOCKSTEP_INLINE Floats softplus(Floats x) {
  const Floats e = exp2(magnitude(x) * -kLog2E);
  const Floats s = e / (2.0F + e);
  return mul_add(s, polynomial(s * s, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9, 2.0F / 11, 2.0F / 13),
                 larger(Floats{}, x));
}

// (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)).
LOCKSTEP_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kFactor = -2 * 0.7978845608F * kLog2E;
  return x / (1.0F + exp2(x * polynomial(x * x, kFactor, kFactor * 0.044715F)));
}

// cap * tanh(x / cap). That identity would lose the digits of a small result, so within ±cap this takes the
// continued fraction of tanh to five terms, whose error there is below 1e-7.
LOCKSTEP_INLINE Floats soft_cap(Floats x, float cap) {
  const Floats u = x * (1 / cap);
  const Floats square = u * u;
  const Floats near =
      x * polynomial(square, 945.0F, 105.0F, 1.0F) / polynomial(square, 945.0F, 420.0F, 15.0F);
  return square < 1.0F ? near : 2 * cap / (1.0F + exp2(u * (-2 * kLog2E))) - cap;
}

// With the Chebyshev fit to erfc from Numerical Recipes, whose relative error is below 1.2e-7.
LOCKSTEP_INLINE Floats gelu_erf(Floats x) {
  const Floats z = magnitude(x) * 0.70710678F;
  const Floats t = 1.0F / mul_add(z, splat(0.5F), splat(1));
  const Floats fit = polynomial(t, -1.26551223F, 1.00002368F, 0.37409196F, 0.09678418F, -0.18628806F,
                                0.27886807F, -1.13520398F, 1.48851587F, -0.82215223F, 0.17087277F);
  const Floats tail = 0.5F * t * exp(mul_add(-z, z, fit));
  return x * (x < 0.0F ? tail : 1.0F - tail);
}

// Ignores NaN.
inline float largest(const float* values, int64_t count) {
  Floats best[2] = {splat(-kInfinity), splat(-kInfinity)};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    best[0] = larger(load(values + i), best[0]);
    best[1] = larger(load(values + i + kLanes), best[1]);
  }
  for (; i < count; i += kLanes) {
    best[0] = larger(keep_up_to(load_up_to(values + i, count - i), count - i, -kInfinity), best[0]);
  }
  return max_of_lanes(larger(best[0], best[1]));
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
