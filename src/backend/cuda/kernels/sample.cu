#include "backend/cuda/kernels/sample.h"

#include <climits>

#include "backend/cuda/kernels/arithmetic.h"
#include "core/philox.h"

namespace lockstep::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kDecideThreads = 256;
constexpr int kNoToken = INT_MAX;

struct Best {
  float value = -kInfinity;
  int index = kNoToken;

  __device__ __forceinline__ bool beats(const Best& other) const {
    return value > other.value || (value == other.value && index < other.index);
  }
  __device__ __forceinline__ void take(const Best& other) {
    if (other.beats(*this)) *this = other;
  }
};

struct SampleShared {
  WarpValues warps;
  int indices[kWarp];
  int counts[kMaxThreads];
};

__device__ Best block_best(Best best) {
  auto& s = shared<SampleShared>();
  for (int offset = kWarp / 2; offset > 0; offset /= 2) {
    best.take(
        {__shfl_xor_sync(kAllLanes, best.value, offset), __shfl_xor_sync(kAllLanes, best.index, offset)});
  }
  __syncthreads();
  if (lane_id() == 0) {
    s.warps.of[warp_id()] = best.value;
    s.indices[warp_id()] = best.index;
  }
  __syncthreads();
  for (int warp = 0; warp < thread_count() / kWarp; ++warp) best.take({s.warps.of[warp], s.indices[warp]});
  return best;
}

__device__ float block_total(float value) { return block_sum(value, shared<SampleShared>().warps); }

// exp(value - largest). A small temperature can make both infinite, which must give 1 and not NaN.
__device__ __forceinline__ float relative_mass(float value, float largest) {
  return value == largest ? 1 : __expf(value - largest);
}

// A row of values that a block reads together: thread t visits t, t + thread_count(), and so on.
struct Row {
  const float* values;
  int count;

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
    constexpr int kAhead = 8;  // Loads in flight, which a branch in `visit` would otherwise keep to one.
    for (int first = thread_id(); first < count; first += kAhead * thread_count()) {
      float loaded[kAhead];
#pragma unroll
      for (int j = 0; j < kAhead; ++j) loaded[j] = values[min(first + j * thread_count(), count - 1)];
#pragma unroll
      for (int j = 0; j < kAhead; ++j) {
        if (const int i = first + j * thread_count(); i < count) visit(loaded[j], i);
      }
    }
  }

  // The best of this thread's values that rank below `after`; by default, of all its values.
  __device__ __forceinline__ Best own_best(Best after = {kInfinity, -1}) const {
    Best best;
    each([&](float value, int i) {
      if (after.beats({value, i})) best.take({value, i});
    });
    return best;
  }
};

// An integer that orders as the float does, with both zeros alike.
__device__ __forceinline__ uint32_t order_key(float value) {
  const uint32_t bits = __float_as_uint(value == 0 ? 0 : value);
  return bits >> 31 ? ~bits : bits | 0x80000000U;
}

// The largest t for which weigh(value), summed over the values >= t, reaches `target`. Weights of 1 give
// top-k's cutoff, and probabilities give top-p's. Each pass over the row finds two more bits of t's
// order_key(). That needs no sort and no atomics, so the order of every sum is fixed.
template <class Weigh>
__device__ __forceinline__ float find_threshold(const Row& row, float target, Weigh weigh) {
  uint32_t found = 0;
  for (int shift = 30; shift >= 0; shift -= 2) {
    float sums[3] = {};
    row.each([&](float value, int) {
      const uint32_t key = order_key(value);
      if (key < found + (1U << shift)) return;
      const float weight = weigh(value);
#pragma unroll
      for (uint32_t digit = 1; digit <= 3; ++digit)
        sums[digit - 1] += key >= found + (digit << shift) ? weight : 0;
    });
    uint32_t digit = 0;
#pragma unroll
    for (const float sum : sums) digit += block_total(sum) >= target ? 1 : 0;
    found += digit << shift;
  }
  return __uint_as_float(found >> 31 ? found & 0x7fffffffU : ~found);
}

__device__ float kth_largest(const Row& row, int k) {
  if (k == 0 || k >= row.count) return -kInfinity;
  return find_threshold(row, static_cast<float>(k), [](float) { return 1.0F; });
}

// The least value that passes top-k, top-p and min-p.
__device__ float filter_floor(const Row& row, const SampleRequest& request) {
  float floor = kth_largest(row, request.top_k);
  if (request.top_p >= 1 && request.min_p <= 0) return floor;
  const float largest = block_best(row.own_best()).value;
  if (request.top_p < 1) {
    const auto mass = [&](float value) { return value >= floor ? relative_mass(value, largest) : 0; };
    float total = 0;
    row.each([&](float value, int) { total += mass(value); });
    floor = fmaxf(floor, find_threshold(row, request.top_p * block_total(total), mass));
  }
  return request.min_p > 0 ? fmaxf(floor, largest + logf(request.min_p)) : floor;
}

__device__ float noise(const SampleRequest& request, int token) {
  const PhiloxWords bits = token_bits(request.seed, request.sample, request.position, token / 4);
  const int word = token % 4;
  return gumbel(word == 0   ? bits.word[0]
                : word == 1 ? bits.word[1]
                : word == 2 ? bits.word[2]
                            : bits.word[3]);
}

// Summarizes one request. Every thread of the block makes every call.
class Summarizer {
 public:
  __device__ __forceinline__ Summarizer(const SummarizeParams& p, int task)
      : p_(p),
        request_(p.tasks[task].request),
        logits_{reinterpret_cast<const float*>(p.logits.data) + request_.row * p.logits.stride,
                static_cast<int>(p.logits.cols)},
        summary_(reinterpret_cast<Summary*>(p.summaries + task * p.layout.bytes())),
        contenders_(reinterpret_cast<Contender*>(summary_ + 1)) {}

  __device__ __forceinline__ void run() {
    Best own;
    float faults = 0;
    logits_.each([&](float logit, int i) {
      own.take({logit, i});
      faults += fabsf(logit) < kInfinity ? 0 : 1;
    });
    const Best top = block_best(own);
    if (block_total(faults) > 0) {
      if (thread_id() == 0) *summary_ = {};
      return;
    }
    float own_sum = 0;
    logits_.each([&](float logit, int) { own_sum += __expf(logit - top.value); });
    const float exp_sum = block_total(own_sum);

    const bool ranks = request_.kind == SampleKind::Rank;
    const bool draws = request_.kind == SampleKind::Draw && request_.temperature > 0;
    Row row = logits_;
    int count = 0;
    if (request_.kind == SampleKind::Score) {
      const int index = request_.token - p_.first_token;
      if (index >= 0 && index < row.count) count = put(0, row, {0, index}, 1);
    } else {
      if (ranks || draws || request_.edit_count > 0 || request_.mask != kNoMask) {
        row = edited(ranks ? top.value : 0, ranks ? logf(exp_sum) : 0, draws ? request_.temperature : 1);
      }
      if (!draws) {
        count = put(0, row, row.values == logits_.values ? top : block_best(row.own_best()), 1);
      } else if (p_.whole_rows || request_.top_k == 0) {
        count = put(0, row, best_draw(row, filter_floor(row, request_), kInfinity), 1);
      } else {
        count = list_top_k(row);
      }
    }
    list_alternatives(ranks ? row : logits_);
    if (thread_id() == 0) *summary_ = {top.value, exp_sum, count, 1};
  }

 private:
  __device__ __forceinline__ bool allows(int column) const {
    const int token = p_.first_token + column;
    return request_.mask == kNoMask || (p_.masks[request_.mask + token / 32] >> token % 32 & 1) != 0;
  }

  // Fills this block's row of scratch with edit(logit - largest - log_sum) / temperature.
  __device__ __forceinline__ Row edited(float largest, float log_sum, float temperature) const {
    float* values = p_.scratch + int64_t{blockIdx.x} * logits_.count;
    logits_.each([&](float logit, int i) {
      values[i] = allows(i) ? (logit - largest - log_sum) / temperature : -kInfinity;
    });
    __syncthreads();
    for (int e = thread_id(); e < request_.edit_count; e += thread_count()) {
      const LogitEdit edit = p_.edits[request_.first_edit + e];
      const int i = edit.token - p_.first_token;
      if (i < 0 || i >= logits_.count || !allows(i)) continue;
      const float value = logits_.values[i] - largest - log_sum;
      const float penalized = value < 0 ? value * edit.penalty : value / edit.penalty;
      values[i] = edit.bias == -kInfinity ? -kInfinity : (penalized + edit.bias) / temperature;
    }
    __syncthreads();
    return {values, logits_.count};
  }

  __device__ __forceinline__ Contender contender(const Row& row, const Best& draw, int copies) const {
    if (draw.index == kNoToken) return {-kInfinity, -kInfinity, 0, kNoToken, 0};
    return {row.values[draw.index], draw.value, logits_.values[draw.index], p_.first_token + draw.index,
            copies};
  }

  // Writes `draw` as contender number `slot`, unless it is banned or absent. Returns the new contender count.
  __device__ __forceinline__ int put(int slot, const Row& row, const Best& draw, int copies) const {
    if (draw.value == -kInfinity) return slot;
    if (thread_id() == 0) contenders_[slot] = contender(row, draw, copies);
    return slot + 1;
  }

  __device__ __forceinline__ Best best_draw(const Row& row, float floor, float ceiling) const {
    Best best;
    for (int i = thread_id(); i < row.count; i += thread_count()) {
      const float value = row.values[i];
      if (value >= floor && value <= ceiling) best.take({value + noise(request_, p_.first_token + i), i});
    }
    return block_best(best);
  }

  // The top k of the whole row lie among the ranks' own top k. So this lists the values above this rank's
  // k-th largest, and one contender for all that equal it. Returns the contender count.
  __device__ __forceinline__ int list_top_k(const Row& row) const {
    const float floor = kth_largest(row, request_.top_k);
    int above = 0;
    float ties = 0;
    row.each([&](float value, int) {
      above += value > floor ? 1 : 0;
      ties += value == floor ? 1 : 0;
    });
    int* counts = shared<SampleShared>().counts;
    counts[thread_id()] = above;
    const int listed = static_cast<int>(block_total(static_cast<float>(above)));
    if (above > 0) {
      int slot = 0;
      for (int thread = 0; thread < thread_id(); ++thread) slot += counts[thread];
      for (int i = thread_id(); i < row.count; i += thread_count()) {
        const float value = row.values[i];
        if (value > floor)
          contenders_[slot++] = contender(row, {value + noise(request_, p_.first_token + i), i}, 1);
      }
    }
    const int copies = static_cast<int>(block_total(ties));
    return put(listed, row, best_draw(row, floor, floor), copies);
  }

  // Lists the row's best tokens, one per round. Each thread offers its best unlisted value, and only the
  // thread whose offer was taken scans for another.
  __device__ __forceinline__ void list_alternatives(const Row& row) const {
    if (request_.alternatives == 0) return;
    Best own = row.own_best();
    for (int slot = 0; slot < request_.alternatives; ++slot) {
      const Best best = block_best(own);
      if (thread_id() == 0) contenders_[p_.layout.contenders + slot] = contender(row, best, 1);
      if (best.index == own.index) own = row.own_best(best);
    }
  }

  const SummarizeParams& p_;
  SampleRequest request_;
  Row logits_;
  Summary* summary_;
  Contender* contenders_;
};

__global__ void __launch_bounds__(kMaxThreads) summarize_kernel(const SummarizeParams p) {
  await_inputs();
  for (int task = static_cast<int>(blockIdx.x); task < p.task_count; task += static_cast<int>(gridDim.x)) {
    Summarizer(p, task).run();
  }
}

// The ranks' summaries of this block's request. A part is one rank's slice of the vocabulary.
struct Parts {
  const DecideParams& p;

  __device__ __forceinline__ const Summary& summary(int part) const {
    return *reinterpret_cast<const Summary*>(p.summaries +
                                             (int64_t{part} * p.task_count + blockIdx.x) * p.layout.bytes());
  }
  __device__ __forceinline__ const Contender* contenders(int part) const {
    return reinterpret_cast<const Contender*>(&summary(part) + 1);
  }
  __device__ __forceinline__ const Contender* alternatives(int part) const {
    return contenders(part) + p.layout.contenders;
  }
  // Visits every `step`-th contender of each part, from `first`.
  template <class Visit>
  __device__ __forceinline__ void each(int first, int step, Visit visit) const {
    for (int part = 0; part < p.parts; ++part) {
      for (int i = first; i < summary(part).contender_count; i += step) visit(contenders(part)[i]);
    }
  }
};

// The token of the contender with the largest draw. With top-k over several ranks, each rank has listed its
// own top k, so top-k, top-p and min-p are first applied here, to all the lists together.
__device__ __forceinline__ int winning_token(const Parts& parts, const SampleRequest& request) {
  const bool listed =
      parts.p.parts > 1 && request.kind == SampleKind::Draw && request.temperature > 0 && request.top_k > 0;
  const auto each_own = [&](auto visit) { parts.each(thread_id(), thread_count(), visit); };
  Best best;
  if (!listed) {
    each_own([&](const Contender& c) { best.take({c.draw, c.token}); });
    return block_best(best).index;
  }
  float largest = -kInfinity;
  each_own([&](const Contender& c) { largest = fmaxf(largest, c.value); });
  largest = block_max(largest, shared<SampleShared>().warps);
  struct Above {
    int tokens = 0;
    float mass = 0;
  };
  const auto above = [&](const Contender& c) {
    Above sum;
    parts.each(0, 1, [&](const Contender& other) {
      if (other.value <= c.value) return;
      sum = {sum.tokens + other.copies, sum.mass + other.copies * relative_mass(other.value, largest)};
    });
    return sum;
  };
  float total = 0;
  each_own([&](const Contender& c) {
    if (above(c).tokens < request.top_k) total += c.copies * relative_mass(c.value, largest);
  });
  total = block_total(total);
  each_own([&](const Contender& c) {
    const Above sum = above(c);
    if (sum.tokens < request.top_k && (request.top_p >= 1 || sum.mass < request.top_p * total) &&
        (request.min_p <= 0 || c.value >= largest + logf(request.min_p))) {
      best.take({c.draw, c.token});
    }
  });
  return block_best(best).index;
}

// One block for each request.
__global__ void __launch_bounds__(kDecideThreads) decide_kernel(const DecideParams p) {
  await_inputs();
  const Parts parts{p};
  const SampleTask task = p.tasks[blockIdx.x];
  const auto report = [&](const Candidate& result) {
    p.candidates[task.result] = result;
    p.sampled[task.result] = result.token;
  };
  bool finite = true;
  float largest = -kInfinity;
  for (int part = 0; part < p.parts; ++part) {
    finite = finite && parts.summary(part).finite != 0;
    largest = fmaxf(largest, parts.summary(part).largest);
  }
  if (!finite) {
    if (thread_id() == 0) report({kNonFiniteLogits});
    return;
  }
  float exp_sum = 0;
  for (int part = 0; part < p.parts; ++part) {
    exp_sum += parts.summary(part).exp_sum * expf(parts.summary(part).largest - largest);
  }
  const auto candidate = [&](const Contender& c) {
    const float logprob = c.logit - largest - logf(exp_sum);
    return Candidate{c.token, logprob, task.request.kind == SampleKind::Rank ? c.value : logprob};
  };

  const int token = winning_token(parts, task.request);
  if (token == kNoToken && thread_id() == 0) report({kAllBanned});
  parts.each(thread_id(), thread_count(), [&](const Contender& c) {
    if (c.token == token) report(candidate(c));
  });

  // Merges the ranks' sorted lists: an alternative's place is the number that beat it, in any list.
  const int wanted = task.request.alternatives;
  for (int item = thread_id(); item < p.parts * wanted; item += thread_count()) {
    const Contender own = parts.alternatives(item / wanted)[item % wanted];
    int place = item % wanted;
    for (int part = 0; part < p.parts; ++part) {
      for (int i = 0; i < wanted && part != item / wanted; ++i) {
        const Contender& other = parts.alternatives(part)[i];
        place += Best{other.value, other.token}.beats({own.value, own.token}) ? 1 : 0;
      }
    }
    if (place < wanted) p.candidates[task.first_alternative + place] = candidate(own);
  }
}

}  // namespace

void summarize_logits(const Queue& queue, const SummarizeParams& params) {
  launch(queue, "the logits' summary",
         {.x = params.task_count < params.scratch_rows ? params.task_count : params.scratch_rows,
          .threads = threads_for(params.logits.cols / 16, kMaxThreads),
          .shared_bytes = sizeof(SampleShared)},
         summarize_kernel, params);
}

void decide(const Queue& queue, const DecideParams& params) {
  launch(queue, "the sampled token",
         {.x = params.task_count,
          .threads = threads_for(params.layout.contenders + params.layout.alternatives, kDecideThreads),
          .shared_bytes = sizeof(SampleShared)},
         decide_kernel, params);
}

}  // namespace lockstep::cuda
