#pragma once

#include "backend/cpu/kernels/math.h"

// Each lane is one channel, stepped through its tokens in order, so a sequence may be cut anywhere. A scan's
// state is [vector of channels][state index][lane]; the part in use stays in the first-level cache.
namespace lockstep::cpu::LOCKSTEP_PATH {

inline float* slot_of(const CacheView& cache, const Run& run) {
  return reinterpret_cast<float*>(cache.base + run.slot * cache.stride);
}

// `inputs` holds a row for each tap, oldest first.
LOCKSTEP_INLINE void convolve(const ConvArgs& args, int64_t taps, const float* const* inputs, int64_t channel,
                              int64_t count, float* out) {
  Floats sum = args.bias == nullptr ? Floats{} : load_up_to(args.bias + channel, count);
  LOCKSTEP_PRAGMA(GCC unroll 4)
  for (int64_t j = 0; j < taps; ++j) {
    sum = mul_add(load_up_to(args.weight + j * args.in.cols + channel, count),
                  load_up_to(inputs[j] + channel, count), sum);
  }
  store_up_to(out + channel, silu(sum), count);
}

inline void causal_conv(const Step& step, const ConvArgs& shared_args, Range channels, Range runs) {
  constexpr int64_t kUsualTaps = 4;
  const ConvArgs args = shared_args;  // A copy, which stores through float pointers cannot alias.
  const int64_t kept = args.taps - 1;
  const int64_t window_stride = round_up(args.in.cols, 16);
  const int64_t bytes = channels.size() * 4;
  for (int64_t j = 0; j <= kept; ++j) prefetch_range(args.weight + j * args.in.cols + channels.begin, bytes);
  for (int64_t index = runs.begin; index < runs.end; ++index) {
    const Run run = step.runs[index];
    float* window = slot_of(args.window, run);
    const float* next_window = slot_of(args.window, step.runs[std::min(index + 1, runs.end - 1)]);
    const float* inputs[kMaxConvTaps];
    for (int64_t j = 0; j < kept; ++j) {
      inputs[j] = window + j * window_stride;
      if (run.position == 0) std::memset(window + j * window_stride + channels.begin, 0, bytes);
      if (index == runs.begin) prefetch_range(inputs[j] + channels.begin, bytes);
      prefetch_range(next_window + j * window_stride + channels.begin, bytes);
    }
    for (int64_t row = run.first_row; row < run.first_row + run.length; ++row) {
      inputs[kept] = floats(args.in, row);
      float* out = floats(args.out, row);
      int64_t c = channels.begin;
      for (; args.taps == kUsualTaps && c + kLanes <= channels.end; c += kLanes) {
        convolve(args, kUsualTaps, inputs, c, kLanes, out);
        prefetch(inputs[kUsualTaps - 1] + c, 2 * args.in.stride * 4);
        prefetch(out + c, 2 * args.out.stride * 4);
      }
      for (; c < channels.end; c += kLanes) convolve(args, args.taps, inputs, c, channels.end - c, out);
      for (int64_t j = 0; j < kept; ++j) inputs[j] = inputs[j + 1];
    }
    for (int64_t j = 0; j < kept; ++j) {
      std::memcpy(window + j * window_stride + channels.begin, inputs[j] + channels.begin, bytes);
    }
  }
}

// Scans `Vectors` vectors of channels from `first`. `rates` is a / ln 2, laid out as the state is.
template <int Vectors>
void scan_channels(const Step& step, const SelectiveScanArgs& args, int64_t first, Range runs, float* rates) {
  const int64_t states = args.b.cols;
  const int64_t vector_stride = states * kLanes;
  const int64_t count = Vectors == 1 ? args.x.cols - first : Vectors * kLanes;
  for (int v = 0; v < Vectors; ++v) {
    for (int64_t n = 0; n < states; ++n) {
      const float* a = args.a + n * args.x.cols + first + v * kLanes;
      store(rates + v * vector_stride + n * kLanes, load_up_to(a, count - v * kLanes) * kLog2E);
    }
  }
  for (int64_t index = runs.begin; index < runs.end; ++index) {
    const Run run = step.runs[index];
    float* state = slot_of(args.state, run) + first * states;
    if (run.position == 0) std::memset(state, 0, Vectors * vector_stride * 4);
    const float* next_state = index + 1 < runs.end
                                  ? slot_of(args.state, step.runs[index + 1]) + first * states
                                  : slot_of(args.state, step.runs[runs.begin]) + (first + count) * states;
    for (int64_t row = run.first_row; row < run.first_row + run.length; ++row) {
      const float* x = floats(args.x, row) + first;
      const float* z = floats(args.z, row) + first;
      const float* b = floats(args.b, row);
      const float* c = floats(args.c, row);
      float* out = floats(args.out, row) + first;
      Floats dt[Vectors];
      Floats input[Vectors];
      Floats y[Vectors];
      LOCKSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int64_t i = v * kLanes;
        const Floats value = load_up_to(x + i, count - i);
        dt[v] = load_up_to(out + i, count - i);
        input[v] = dt[v] * value;
        y[v] = load_up_to(args.d + first + i, count - i) * value;
        prefetch(x + i, 2 * args.x.stride * 4);
        prefetch(z + i, 2 * args.z.stride * 4);
        prefetch(out + i, 2 * args.out.stride * 4);
      }
      for (int64_t n = 0; n < states; ++n) {
        const Floats b_n = splat(b[n]);
        const Floats c_n = splat(c[n]);
        LOCKSTEP_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const int64_t at = v * vector_stride + n * kLanes;
          const Floats h = mul_add(exp2(dt[v] * load(rates + at)), load(state + at), input[v] * b_n);
          store(state + at, h);
          y[v] = mul_add(h, c_n, y[v]);
          prefetch(next_state, at * 4);
        }
      }
      LOCKSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int64_t i = v * kLanes;
        store_up_to(out + i, y[v] * silu(load_up_to(z + i, count - i)), count - i);
      }
    }
  }
}

inline void selective_scan(const Step& step, const SelectiveScanArgs& args, Range channels, Range runs,
                           float* scratch) {
  // A decode step finds these in main memory. Asking for them all at once overlaps the waits.
  const int64_t states = args.b.cols;
  for (int64_t n = 0; n < states; ++n)
    prefetch_range(args.a + n * args.x.cols + channels.begin, channels.size() * 4);
  prefetch_range(args.d + channels.begin, channels.size() * 4);
  prefetch_range(slot_of(args.state, step.runs[runs.begin]) + channels.begin * states,
                 kVectorPadding * states * 4);
  int64_t first = channels.begin;
  for (; first + kVectorGroup * kLanes <= channels.end; first += kVectorGroup * kLanes) {
    scan_channels<kVectorGroup>(step, args, first, runs, scratch);
  }
  for (; first < channels.end; first += kLanes) scan_channels<1>(step, args, first, runs, scratch);
}

// Scans `Vectors` vectors of a head's channels from `first`.
template <int Vectors>
void scan_head_channels(const Run& run, const SsdScanArgs& args, int64_t head, int64_t first) {
  const int64_t states = args.state_size;
  const int64_t vector_stride = states * kLanes;
  const int64_t count = Vectors == 1 ? args.head_dim - first : Vectors * kLanes;
  const int64_t column = head * args.head_dim + first;
  const int64_t group_column = (args.head_offset + head) / args.heads_per_group * states;
  float* state = slot_of(args.state, run) + head * state_bytes(states, args.head_dim) / 4 + first * states;
  if (run.position == 0) std::memset(state, 0, Vectors * vector_stride * 4);
  for (int64_t row = run.first_row; row < run.first_row + run.length; ++row) {
    const float* x = floats(args.x, row) + column;
    const float* z = floats(args.z, row) + column;
    const float* b = floats(args.b, row) + group_column;
    const float* c = floats(args.c, row) + group_column;
    float* out = floats(args.out, row) + column;
    const Floats unbounded = softplus(splat(floats(args.dt, row)[head] + args.dt_bias[head]));
    const Floats dt = smaller(splat(args.dt_max), larger(splat(args.dt_min), unbounded));
    // The next state in memory is usually the next to be scanned.
    const int64_t ahead = run.length == 1 ? Vectors * vector_stride * 4 : 0;
    const Floats decay = exp(dt * args.a[head]);
    Floats input[Vectors];
    Floats y[Vectors];
    LOCKSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats value = load_up_to(x + v * kLanes, count - v * kLanes);
      input[v] = dt * value;
      y[v] = value * args.d[head];
      prefetch(x + v * kLanes, args.x.stride * 4);
      prefetch(z + v * kLanes, args.z.stride * 4);
    }
    for (int64_t n = 0; n < states; ++n) {
      const Floats b_n = splat(b[n]);
      const Floats c_n = splat(c[n]);
      LOCKSTEP_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* at = state + v * vector_stride + n * kLanes;
        const Floats h = mul_add(decay, load(at), input[v] * b_n);
        store(at, h);
        prefetch(at, ahead);
        y[v] = mul_add(h, c_n, y[v]);
      }
    }
    LOCKSTEP_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t i = v * kLanes;
      store_up_to(out + i, y[v] * silu(load_up_to(z + i, count - i)), count - i);
    }
  }
}

inline void ssd_scan(const Run& run, const SsdScanArgs& args, int64_t head) {
  int64_t first = 0;
  for (; first + kVectorGroup * kLanes <= args.head_dim; first += kVectorGroup * kLanes) {
    scan_head_channels<kVectorGroup>(run, args, head, first);
  }
  for (; first < args.head_dim; first += kLanes) scan_head_channels<1>(run, args, head, first);
}

}  // namespace lockstep::cpu::LOCKSTEP_PATH
