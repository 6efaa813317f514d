#include "backend/cpu/kernels/prelude.h"

#define LOCKSTEP_PATH portable
#define LOCKSTEP_LANES 4

#include "backend/cpu/kernels/vector.h"

// The primitives that every path supplies, here with what any processor has: SSE2 on x86-64, NEON on Arm.
namespace lockstep::cpu::portable {

constexpr int kMaxTileRows = 4;  // Of a GEMM tile, which is two vectors wide. Set by the register count.
constexpr int kMaxIntegerTileRows = 4;  // Likewise, for integer weights. It may be half of that.
constexpr int kVectorGroup = 2;         // How many vectors attention and the scans work on at once.
constexpr bool kBf16Dot = false;
constexpr uint8_t kInt8Offset = 0;
// Whether dot_int4() keeps two 16-bit sums in each lane. A group's fit: each is at most 16 * 15 * 127.
constexpr bool kShortInt4Sums = false;

// x = whole + the returned fraction, in [-0.5, 0.5]; apply_exponent() multiplies by 2^whole.
using emulated::apply_exponent;
using emulated::split_exponent;

LOCKSTEP_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// `count` is below kLanes. The other lanes load as zeros.
inline Floats load_few(const float* from, int64_t count) {
  Floats v = {};
  for (int64_t lane = 0; lane < count; ++lane) v[lane] = from[lane];
  return v;
}
inline void store_few(float* to, Floats v, int64_t count) {
  for (int64_t lane = 0; lane < count; ++lane) to[lane] = v[lane];
}

// Bit i is set if a[i] >= b[i].
LOCKSTEP_INLINE uint32_t lanes_at_least(Floats a, Floats b) {
  return sum_of_lanes((a >= b) & Ints{1, 2, 4, 8});
}

LOCKSTEP_INLINE Floats widen_f16(Halves v) {
#ifdef __aarch64__
  return vcvt_f32_f16(as<float16x4_t>(v));
#else
  // As half_to_float().
  const Ints bits = __builtin_convertvector(v, Ints);
  const Ints size = bits & 0x7fff;
  const Ints finite = as<Ints>(as<Floats>(size << 13) * 0x1p112F);
  return as<Floats>(as<Words>(finite | ((size >= 0x7c00) & 0x7f800000)) | as<Words>(bits ^ size) << 16);
#endif
}
LOCKSTEP_INLINE Floats widen_bf16(Halves v) { return as<Floats>(__builtin_convertvector(v, Words) << 16); }
inline Halves narrow_f16(Floats v) {
  return Halves{float_to_half(v[0]), float_to_half(v[1]), float_to_half(v[2]), float_to_half(v[3])};
}
using emulated::narrow_bf16;
LOCKSTEP_INLINE void store_bytes(int8_t* to, Ints v) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<int8_t>(v[lane]);
}

LOCKSTEP_INLINE Longs multiply_low_words(Longs a, Longs b) { return (a & UINT32_MAX) * (b & UINT32_MAX); }

// Each byte of `indices` is below 16, and becomes that byte of the table, which repeats every 16 bytes.
LOCKSTEP_INLINE Words look_up_bytes(Words table, Words indices) {
#ifdef __aarch64__
  return as<Words>(vqtbl1q_u8(as<uint8x16_t>(table), as<uint8x16_t>(indices)));
#else
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes found = {};
  for (int i = 0; i < 16; ++i) found[i] = as<Bytes>(table)[as<Bytes>(indices)[i]];
  return as<Words>(found);
#endif
}

// Each lane adds the dot product of its two bf16 values. This and the next are defined only where kBf16Dot.
Floats dot_bf16(Floats sum, Ints weights, Ints inputs);
// Writes v[i] to half 0 or 1 of word i. The other halves, which another thread may write, are not touched.
void store_in_pairs(void* words, Halves v, int64_t half);

// Each lane adds the dot product of its four bytes. Inputs are signed. Weights are signed plus kInt8Offset
// for dot_int8(), and from 0 to 24 for dot_int4().
LOCKSTEP_INLINE Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  const Shorts low = (as<Shorts>(as<Words>(weights) << 8) >> 8) * (as<Shorts>(as<Words>(inputs) << 8) >> 8);
  const Ints pairs = as<Ints>(low + (as<Shorts>(weights) >> 8) * (as<Shorts>(inputs) >> 8));
  return sum + (pairs >> 16) + (as<Ints>(as<Words>(pairs) << 16) >> 16);
}
LOCKSTEP_INLINE Ints dot_int4(Ints sum, Ints weights, Ints inputs) { return dot_int8(sum, weights, inputs); }
// The sum of each lane's two 16-bit halves. Defined only where kShortInt4Sums.
Ints add_halves(Ints sums);

}  // namespace lockstep::cpu::portable

#include "backend/cpu/kernels/table.h"

constinit const lockstep::cpu::Kernels lockstep::cpu::kPortableKernels = portable::kernel_table("portable");
