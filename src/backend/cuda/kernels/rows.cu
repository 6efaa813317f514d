#include "backend/cuda/kernels/rows.h"

#include "backend/cuda/kernels/fp8_rows.h"

namespace lockstep::cuda {
namespace {

constexpr int kMaxThreads = 512;

__device__ __forceinline__ Floats plus(Floats v, const Floats& other) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) v[i] += other[i];
  return v;
}

struct AddNormParams {
  Step step;
  AddNormArgs args;
  Fp8Rows fp8_copy;
};

// One block for each row. A thread keeps its first vector, which for most models is its only one, in
// registers, and reads any others back from the residual.
__global__ void __launch_bounds__(kMaxThreads, 2) add_norm_kernel(const AddNormParams p) {
  const AddNormArgs& a = p.args;
  const int64_t row = blockIdx.x;
  const int cols = static_cast<int>(a.residual.cols);
  const int own = thread_id() * kVector;
  const int stride = thread_count() * kVector;
  const auto optional = [&](const float* from, int col) {
    return from ? load8(from + col, cols - col) : Floats{};
  };
  if (row == 0 && own < cols) {
    if (a.weight != nullptr) ptx::prefetch_l2(a.weight + own);
    if (a.bias != nullptr) ptx::prefetch_l2(a.bias + own);
    if (a.norm_bias != nullptr) ptx::prefetch_l2(a.norm_bias + own);
  }
  if (p.fp8_copy.values != nullptr) {
    await_inputs_and_hold_next();
  } else {
    await_inputs();
  }

  float delta_scale = 1;
  if (a.deferred_width > 0) {
    delta_scale = rsqrtf(*element<float>(a.delta, row, a.delta.cols) / a.deferred_width + a.epsilon);
  }
  const float* position_row = nullptr;
  if (a.position_table != nullptr && p.step.row_runs[row] != kPaddingRow) {
    const Run run = p.step.runs[p.step.row_runs[row]];
    position_row = a.position_table + (run.position + row - run.first_row) * cols;
  }
  float* residual = element<float>(a.residual, row, 0);
  Floats own_values{};
  float sum = 0;
  for (int col = own; col < cols; col += stride) {
    const Floats before = a.first ? Floats{} : load8(residual + col, cols - col);
    const Floats bias = optional(a.bias, col);
    Floats v = scaled(plus(scaled(load8(a.delta, row, col), delta_scale), bias), a.multiplier);
    if (position_row != nullptr) v = plus(v, load8(position_row + col, cols - col));
    v = plus(before, v);
    store8(residual + col, cols - col, v);
    if (col == own) own_values = v;
#pragma unroll
    for (int i = 0; i < kVector; ++i) sum += v[i];
  }
  const auto values_at = [&](int col) { return col == own ? own_values : load8(residual + col, cols - col); };

  auto& warps = shared<WarpValues>();
  const float mean = a.kind == NormKind::Layer ? block_sum(sum, warps) / cols : 0;
  float squares = 0;
  for (int col = own; col < cols; col += stride) {
    const Floats v = values_at(col);
#pragma unroll
    for (int i = 0; i < kVector; ++i) squares += col + i < cols ? (v[i] - mean) * (v[i] - mean) : 0;
  }
  const float scale = rsqrtf(block_sum(squares, warps) / cols + a.epsilon);
  for (int col = own; col < cols; col += stride) {
    const Floats weight = optional(a.weight, col);
    const Floats bias = optional(a.norm_bias, col);
    Floats v = values_at(col);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (a.weight != nullptr) v[i] = fmaf((v[i] - mean) * scale, weight[i], bias[i]);
    }
    if (a.replaces_residual) store8(residual + col, cols - col, v);
    store8(a.out, row, col, v);
  }
  // Each thread reads back only what it wrote.
  if (p.fp8_copy.values != nullptr) quantize_fp8_row(a.out, row, p.fp8_copy);
}

struct GroupNormParams {
  GroupNormArgs args;
  GroupNormPass pass;
};

// One block for each row and group, including groups of which this rank holds nothing.
__global__ void __launch_bounds__(kMaxThreads) group_norm_kernel(const GroupNormParams p) {
  await_inputs();
  const GroupNormArgs& a = p.args;
  const bool deferred = a.scope == GroupNormScope::Deferred;
  const int64_t row = blockIdx.x;
  const int group = static_cast<int>(blockIdx.y);
  const int cols = static_cast<int>(a.x.cols);
  const int start = static_cast<int>(group * a.group_width - a.first_column);
  const int begin = min(max(start, 0), cols);
  const int end = deferred ? cols : min(max(start + static_cast<int>(a.group_width), 0), cols);
  const Matrix x = slice(a.x, begin, end - begin);

  float squares = 0;
  if (p.pass == GroupNormPass::Apply) {
    squares = *element<float>(a.sums, row, group);
  } else {
    for (int col = thread_id() * kVector; col < x.cols; col += thread_count() * kVector) {
      const Floats v = load8(x, row, col);
#pragma unroll
      for (int i = 0; i < kVector; ++i) squares = fmaf(v[i], v[i], squares);
    }
    squares = block_sum(squares, shared<WarpValues>());
    if (a.scope != GroupNormScope::Local && thread_id() == 0) *element<float>(a.sums, row, group) = squares;
  }
  if (p.pass == GroupNormPass::Measure) return;

  const float scale = deferred ? 1 : rsqrtf(squares / a.group_width + a.epsilon);
  for (int col = thread_id() * kVector; col < x.cols; col += thread_count() * kVector) {
    Floats v = scaled(load8(x, row, col), scale);
    if (a.weight != nullptr) {
      const Floats weight = load8(a.weight + begin + col, x.cols - col);
#pragma unroll
      for (int i = 0; i < kVector; ++i) v[i] *= weight[i];
    }
    store8(x, row, col, v);
  }
}

// The grid is [row, part of the row].
__global__ void __launch_bounds__(kMaxThreads) gate_kernel(const GateArgs a) {
  await_inputs();
  const int64_t col = (int64_t{blockIdx.y} * thread_count() + thread_id()) * kVector;
  if (col >= a.x.cols) return;
  const Fetched fetched = fetch8(a.x, blockIdx.x, col);
  const Floats gate = load8(a.gate, blockIdx.x, col);
  Floats x = fetched.floats();
#pragma unroll
  for (int i = 0; i < kVector; ++i) x[i] *= times_sigmoid(a.by_silu ? gate[i] : 1, gate[i]);
  store8(a.x, blockIdx.x, col, x);
}

struct CopyParams {
  Matrix from;
  const int32_t* rows;
  Matrix to;
};

__global__ void __launch_bounds__(kMaxThreads) copy_rows_kernel(const CopyParams p) {
  await_inputs();
  const int64_t row = p.rows != nullptr ? p.rows[blockIdx.x] : static_cast<int32_t>(blockIdx.x);
  for (int col = thread_id() * kVector; col < p.to.cols; col += thread_count() * kVector) {
    store8(p.to, blockIdx.x, col, load8(p.from, row, col));
  }
}

struct GatherParams {
  Matrix from;
  const int32_t* columns;
  const float* scales;
  Matrix to;
};

constexpr int kGatherThreads = 128;

// The columns and scales belong to the weights, so they load while the previous kernel ends.
__global__ void __launch_bounds__(kGatherThreads) gather_columns_kernel(const GatherParams p) {
  const int64_t col = (int64_t{blockIdx.y} * thread_count() + thread_id()) * kVector;
  const bool held = col < p.to.cols;
  int32_t sources[kVector];
  Floats v;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    sources[i] = held ? p.columns[col + i] : -1;
    v[i] = held && p.scales != nullptr ? p.scales[col + i] : 1;
  }
  await_inputs();
  uint32_t bits[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) bits[i] = sources[i] < 0 ? 0 : fetch1(p.from, blockIdx.x, sources[i]);
#pragma unroll
  for (int i = 0; i < kVector; ++i) v[i] *= widen(bits[i], p.from.dtype);
  if (held) store8(p.to, blockIdx.x, col, v);
}

__global__ void __launch_bounds__(kMaxThreads) sum_rows_kernel(const CopyParams p) {
  await_inputs();
  const int64_t col = (int64_t{blockIdx.x} * thread_count() + thread_id()) * kVector;
  if (col >= p.to.cols) return;
  Floats sum = load8(p.from, 0, col);
  for (int64_t row = 1; row < p.from.rows; ++row) sum = plus(sum, load8(p.from, row, col));
  store8(p.to, 0, col, sum);
}

struct ReadParams {
  const uint4* data;
  int64_t count;
  uint32_t* sink;
};

constexpr int kReadsPerThread = 8;

__global__ void __launch_bounds__(kMaxThreads) read_kernel(const ReadParams p) {
  await_inputs();
  const int64_t first = int64_t{blockIdx.x} * thread_count() * kReadsPerThread + thread_id();
  uint4 words[kReadsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kReadsPerThread; ++i) {
    const int64_t index = first + i * thread_count();
    if (index < p.count) words[i] = ptx::load_streaming(p.data + index);
  }
  uint32_t mixed = 0;
#pragma unroll
  for (const uint4& word : words) mixed ^= word.x ^ word.y ^ word.z ^ word.w;
  if (mixed == 1) *p.sink = mixed;  // Keeps the loads alive.
}

int64_t row_threads(int64_t cols) { return threads_for(ceil_div(cols, kVector), kMaxThreads); }

}  // namespace

void add_norm_rows(const Queue& queue, const Step& step, const AddNormArgs& args, const Fp8Rows& fp8_copy) {
  launch(queue, "the norm",
         {.x = args.out.rows, .threads = row_threads(args.out.cols), .shared_bytes = sizeof(WarpValues)},
         add_norm_kernel, AddNormParams{step, args, fp8_copy});
}

void group_norm_rows(const Queue& queue, const GroupNormArgs& args, GroupNormPass pass) {
  const int64_t groups =
      args.scope == GroupNormScope::Local ? args.x.cols / args.group_width : args.sums.cols;
  launch(queue, "the group norm",
         {.x = args.x.rows,
          .y = groups,
          .threads = row_threads(args.scope == GroupNormScope::Deferred ? args.x.cols : args.group_width),
          .shared_bytes = sizeof(WarpValues)},
         group_norm_kernel, GroupNormParams{args, pass});
}

void gate_rows(const Queue& queue, const GateArgs& args) {
  const int64_t threads = row_threads(args.x.cols);
  launch(queue, "the gate",
         {.x = args.x.rows, .y = ceil_div(args.x.cols, threads * kVector), .threads = threads}, gate_kernel,
         args);
}

void copy_rows(const Queue& queue, const Matrix& from, const int32_t* rows, const Matrix& to) {
  launch(queue, "the row copy", {.x = to.rows, .threads = row_threads(to.cols)}, copy_rows_kernel,
         CopyParams{from, rows, to});
}

void gather_columns(const Queue& queue, const Matrix& from, const int32_t* columns, const float* scales,
                    const Matrix& to) {
  const int64_t threads = threads_for(to.cols / kVector, kGatherThreads);
  launch(queue, "the ordering of inputs",
         {.x = to.rows, .y = ceil_div(to.cols, threads * kVector), .threads = threads}, gather_columns_kernel,
         GatherParams{from, columns, scales, to});
}

void sum_rows(const Queue& queue, const Matrix& parts, const Matrix& to) {
  const int64_t threads = row_threads(to.cols);
  launch(queue, "the sum over ranks", {.x = ceil_div(to.cols, threads * kVector), .threads = threads},
         sum_rows_kernel, CopyParams{parts, nullptr, to});
}

void read_through(const Queue& queue, const std::byte* data, int64_t bytes, uint32_t* sink) {
  constexpr int64_t kThreads = 256;
  const int64_t count = bytes / 16;
  launch(queue, "the bandwidth probe",
         {.x = ceil_div(count, kThreads * kReadsPerThread), .threads = kThreads}, read_kernel,
         ReadParams{reinterpret_cast<const uint4*>(data), count, sink});
}

cudaError_t kernel_attributes(cudaFuncAttributes& attributes) {
  return cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(read_kernel));
}

}  // namespace lockstep::cuda
