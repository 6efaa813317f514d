#include "backend/cuda/kernels/delta_head.h"

// The gated delta rule as a recurrence. The columns of a state do not affect each other, so a team of lanes
// holds a few of them in registers for a whole run, eight of each column's values in each lane. Every token
// goes through the same instructions, so the results do not depend on where runs begin.
namespace lockstep::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTeamColumns = 4;

struct ScanParams {
  Step step;
  DeltaScanArgs args;
  bool only_single_tokens;
};

// A lane's inputs for one token, on their way from memory.
struct Token {
  Fetched q;
  Fetched k;
  uint32_t v[kTeamColumns];
  uint32_t dt;
  uint32_t beta;
};

__device__ __forceinline__ Token fetch_token(const DeltaScanArgs& a, const DeltaHead& head, int64_t row,
                                             int first_key) {
  Token token{fetch8(head.q, row, first_key),
              fetch8(head.k, row, first_key),
              {},
              fetch1(a.dt, row, head.index),
              fetch1(a.beta, row, head.index)};
#pragma unroll
  for (int j = 0; j < kTeamColumns; ++j) {
    if (j < head.v.cols) token.v[j] = fetch1(head.v, row, j);
  }
  return token;
}

__device__ __forceinline__ float dot(const Floats& x, const Floats& y) {
  float sum = 0;
#pragma unroll
  for (int n = 0; n < kVector; ++n) sum = fmaf(x[n], y[n], sum);
  return sum;
}

// All the sums over the key's dimensions that a token needs. They are taken before q and k are normalized and
// before the state changes, so that none waits for another.
struct Dots {
  float qq;
  float kk;
  float qk;
  float qh[kTeamColumns];
  float kh[kTeamColumns];
};

__device__ __forceinline__ Dots team_dots(const Floats& q, const Floats& k, const Floats (&h)[kTeamColumns],
                                          int lanes) {
  Dots dots{dot(q, q), dot(k, k), dot(q, k), {}, {}};
#pragma unroll
  for (int j = 0; j < kTeamColumns; ++j) {
    dots.qh[j] = dot(q, h[j]);
    dots.kh[j] = dot(k, h[j]);
  }
  for (int offset = lanes / 2; offset > 0; offset /= 2) {
    const auto add_partner = [offset](float& sum) { sum += __shfl_xor_sync(kAllLanes, sum, offset); };
    add_partner(dots.qq);
    add_partner(dots.kk);
    add_partner(dots.qk);
#pragma unroll
    for (int j = 0; j < kTeamColumns; ++j) {
      add_partner(dots.qh[j]);
      add_partner(dots.kh[j]);
    }
  }
  return dots;
}

// The grid is [run, head, part of the head's columns].
__global__ void __launch_bounds__(kThreads, 4) scan_deltas_kernel(const ScanParams p) {
  await_inputs();
  const DeltaScanArgs& a = p.args;
  const Run run = p.step.runs[blockIdx.x];
  if (run.length == 0 || (p.only_single_tokens && run.length > 1)) return;
  const int key_dim = static_cast<int>(a.key_dim);
  const int lanes = team_size(key_dim, kVector);
  const int first_key = thread_id() % lanes * kVector;
  const int team = (static_cast<int>(blockIdx.z) * thread_count() + thread_id()) / lanes;
  const DeltaHead head(a, run, team * kTeamColumns, kTeamColumns);
  const auto held = [&](int j) { return j < head.v.cols ? key_dim - first_key : 0; };
  const float out_scale = rsqrtf(static_cast<float>(key_dim));

  Floats h[kTeamColumns];
#pragma unroll
  for (int j = 0; j < kTeamColumns; ++j)
    h[j] = load8(head.state + j * key_dim + first_key, run.position > 0 ? held(j) : 0);
  const int end = run.first_row + run.length;
  Token next = fetch_token(a, head, run.first_row, first_key);
#pragma unroll 1
  for (int row = run.first_row; row < end; ++row) {
    const Token token = next;
    const Floats q = token.q.floats();
    const Floats k = token.k.floats();
    if (row + 1 < end) next = fetch_token(a, head, row + 1, first_key);
    const float decay = __expf(head.log_decay(widen(token.dt, a.dt.dtype)));
    const float beta = times_sigmoid(1, widen(token.beta, a.beta.dtype));
    const Dots dots = team_dots(q, k, h, lanes);
    const float key_scale = inverse_norm(dots.kk);
    const float query_scale = inverse_norm(dots.qq) * out_scale;
#pragma unroll
    for (int j = 0; j < kTeamColumns; ++j) {
      const float missing = fmaf(-decay * key_scale, dots.kh[j], widen(token.v[j], a.v.dtype));
      const float update = beta * key_scale * missing;
#pragma unroll
      for (int n = 0; n < kVector; ++n) h[j][n] = fmaf(update, k[n], decay * h[j][n]);
      if (first_key == 0 && j < head.out.cols)
        store1(head.out, row, j, fmaf(update, dots.qk, decay * dots.qh[j]) * query_scale);
    }
  }
#pragma unroll
  for (int j = 0; j < kTeamColumns; ++j) store8(head.state + j * key_dim + first_key, held(j), h[j]);
}

}  // namespace

void scan_deltas(const Queue& queue, const Step& step, const DeltaScanArgs& args, bool only_single_tokens) {
  const int64_t lanes = ceil_div(args.value_dim, kTeamColumns) * team_size(args.key_dim, kVector);
  const int64_t threads = threads_for(lanes, kThreads);
  launch(queue, "the delta scan",
         {.x = step.run_count, .y = args.heads, .z = ceil_div(lanes, threads), .threads = threads},
         scan_deltas_kernel, ScanParams{step, args, only_single_tokens});
}

}  // namespace lockstep::cuda
