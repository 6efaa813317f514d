#include "backend/cpu/expert_mixer.h"

#include <utility>

#include "backend/cpu/packing.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kBlockPairs = 192;
constexpr int64_t kTaskBytes = 256 << 10;

int64_t most_pairs(const Workload& workload) {
  int64_t chosen = 0;
  for (const MixtureShape& mixture : workload.mixtures) chosen = std::max(chosen, mixture.chosen);
  return chosen * std::max(workload.limits.rows, workload.limits.outputs);
}

// Rows begin on cache lines, so that threads share none.
Matrix pair_matrix(std::byte* data, int64_t pairs, int64_t cols) {
  return {data, DType::F32, pairs, cols, round_up(cols, 16)};
}

// Of both products' results.
int64_t pair_value_bytes(const Workload& workload) {
  int64_t floats = 0;
  for (const MixtureShape& mixture : workload.mixtures)
    floats = std::max(floats, round_up(mixture.up.rows, 16) + round_up(mixture.down.rows, 16));
  return most_pairs(workload) * floats * size_of(DType::F32);
}

int64_t input_bytes(const Kernels& kernels, DType dtype, const Workload& workload) {
  std::vector<MatrixShape> shapes;
  for (const MixtureShape& mixture : workload.mixtures)
    shapes.insert(shapes.end(), {mixture.up, mixture.down});
  return staged_bytes(kernels, dtype, shapes, std::min(kBlockPairs, most_pairs(workload)));
}

}  // namespace

int64_t ExpertMixer::workspace_bytes(const Kernels& kernels, const DeviceInfo& info,
                                     const Workload& workload) {
  if (workload.mixtures.empty()) return 0;
  return pair_value_bytes(workload) +
         info.host_threads * (input_bytes(kernels, info.dtype, workload) + sums_bytes(kernels, kBlockPairs));
}

ExpertMixer::ExpertMixer(const Kernels& kernels, ThreadPool& pool, DType dtype, const Workload& workload)
    : kernels_(kernels), pool_(pool), dtype_(dtype) {
  if (workload.mixtures.empty()) return;
  pair_values_ = allocate_host(pair_value_bytes(workload));
  inputs_ = ThreadScratch(pool.size(), input_bytes(kernels, dtype, workload));
  sums_ = ThreadScratch(pool.size(), sums_bytes(kernels, kBlockPairs));
  staged_.resize(pool.size());
  next_places_.reserve(kMaxExperts);
  places_.resize(most_pairs(workload));
  sorted_rows_.resize(places_.size());
  blocks_.reserve(kMaxExperts + places_.size() / kBlockPairs);
}

void ExpertMixer::run(const MixExpertsArgs& args) {
  const int64_t pairs = args.in.rows * args.routing.chosen;
  if (pairs == 0) return;
  sort_pairs(args.routing, args.in.rows);
  const Matrix hidden = pair_matrix(pair_values_.get(), pairs, args.hidden_cols());
  const Matrix results = pair_matrix(hidden.row(pairs), pairs, args.out.cols);
  multiply(args.up, {.in = args.in, .activation = args.activation, .out = hidden, .cap = args.cap},
           sorted_rows_.data());
  multiply(args.down, {.in = hidden, .out = results}, nullptr);
  add_up(args, results);
}

void ExpertMixer::sort_pairs(const Routing& routing, int64_t rows) {
  const std::span choices(routing.choices, rows * routing.chosen);
  next_places_.assign(routing.experts, 0);
  for (const ExpertChoice& choice : choices) ++next_places_[choice.expert];
  blocks_.clear();
  int32_t first = 0;
  for (int64_t expert = 0; expert < routing.experts; ++expert) {
    const int32_t count = std::exchange(next_places_[expert], first);
    const int64_t parts = ceil_div(count, kBlockPairs);
    for (int64_t part = 0; part < parts; ++part) {
      const Range share = split_evenly(count, parts, part);
      blocks_.push_back({expert, {first + share.begin, first + share.end}});
    }
    first += count;
  }
  for (int64_t pair = 0; pair < std::ssize(choices); ++pair) {
    places_[pair] = next_places_[choices[pair].expert]++;
    sorted_rows_[places_[pair]] = static_cast<int32_t>(pair / routing.chosen);
  }
}

void ExpertMixer::multiply(const ExpertMatrices& weights, const LinearArgs& product, const int32_t* in_rows) {
  const PanelLayout layout = panel_layout(kernels_, dtype_, weights.first.shape);
  const int64_t blocks = std::ssize(blocks_);
  // A thread takes consecutive tasks, so it stages a block's inputs once for most of that block's panels.
  const int64_t parts =
      std::min(layout.panels, std::max(ceil_div(8 * pool_.size(), blocks), layout.bytes() / kTaskBytes));
  std::ranges::fill(staged_, Staged{});
  const int64_t cycles = layout.bytes() * (product.out.rows + 8 * blocks) / 128;
  pool_.for_each(blocks * parts, cycles, [&](int64_t task, int thread) {
    const int64_t block = task / parts;
    const auto [expert, pairs] = blocks_[block];
    GemmJob job{.args = product,
                .in_rows = in_rows != nullptr ? in_rows + pairs.begin : nullptr,
                .layout = layout,
                .staged = reinterpret_cast<std::byte*>(inputs_.floats(thread))};
    job.args.in = product.in.row_range(in_rows != nullptr ? 0 : pairs.begin, pairs.size());
    job.args.weight = weights.matrix_of(expert);
    job.args.bias = weights.bias_of(expert);
    job.args.out = product.out.row_range(pairs.begin, pairs.size());
    const int64_t tiles = cut_into_tiles(kernels_, gemm_plans().front(), job);
    if (std::exchange(staged_[thread].block, block) != block) kernels_.stage_inputs(job, {0, pairs.size()});
    const Range panels = split_evenly(layout.panels, parts, task % parts);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel)
      kernels_.multiply_panel(job, panel, {0, tiles}, sums_.floats(thread));
  });
}

void ExpertMixer::add_up(const MixExpertsArgs& args, const Matrix& results) {
  const Routing& routing = args.routing;
  const int64_t cols = args.out.cols;
  pool_.for_ranges(args.in.rows, results.rows * cols / 4, [&](Range rows, int) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* const out = floats(args.out, row);
      if (!args.adds_to_out) {
        std::fill_n(out, cols, 0.0F);
      } else if (routing.shared_weights != nullptr) {
        kernels_.rescale(out, cols, routing.shared_weights[row], nullptr);
      }
      for (int64_t pair = row * routing.chosen; pair < (row + 1) * routing.chosen; ++pair)
        kernels_.add_scaled(out, floats(results, places_[pair]), cols, routing.choices[pair].weight);
    }
  });
}

}  // namespace lockstep::cpu
