// The ops whose work is small enough for the CPU to do in full. Each back end gets a copy of the call with
// operands of its own, drawn from the same seed.
#include <algorithm>
#include <cmath>

#include "engine/gpu_check/comparison.h"
#include "engine/gpu_check/operands.h"
#include "engine/gpu_check/trial_steps.h"
#include "engine/gpu_check/trials.h"

namespace lockstep {
namespace {

// Keys and values each lose up to 2^-4, and the keys' errors pass through an exponential.
constexpr double kFp8CacheTolerance = 0x1p-2;
constexpr int64_t kTrialWindow = 53;  // Also the length from which runs are long.

// One back end's copy of an op call.
class OpCopy {
 public:
  OpCopy(Backend& backend, const SequenceOpCall& call, const StepLimits& limits, const TrialSteps& steps)
      : call_(call), limits_(limits), steps_(steps), memory_(backend) {
    std::visit([this](auto& args) { replace_operands(args); }, call_);
  }
  OpCopy(const OpCopy&) = delete;

  // Returns the rows of each result in turn, with their width.
  std::vector<std::pair<Floats, int64_t>> run(const TrialStep& step) {
    const Step counts{.rows = std::ssize(step.batch.tokens), .outputs = std::ssize(step.batch.output_rows)};
    for (const Operand& operand : operands_) {
      const Matrix rows = operand.rows_in(counts);
      if (operand.role == Role::Output) {
        memory_.spoil(rows);
      } else {
        memory_.write(
            rows, random_.between(rows.rows * rows.cols, operand.lowest * operand.scale, 2 * operand.scale));
      }
    }
    memory_.backend().executor().run(step.batch, step.replayable, [this](const Step& padded) {
      for (const Operand& operand : operands_) operand.argument->rows = operand.rows_in(padded).rows;
      std::visit([&](const auto& args) { call(memory_.backend().ops(), padded, args); }, call_);
    });
    std::vector<std::pair<Floats, int64_t>> results;
    for (const Operand& operand : operands_) {
      if (operand.role != Role::Input)
        results.emplace_back(memory_.read(operand.rows_in(counts)), operand.whole.cols);
    }
    return results;
  }

 private:
  enum class Role { Input, Output, Both };

  struct Operand {
    Matrix* argument;  // Within call_.
    Matrix whole;
    Role role;
    float lowest = -2;
    float scale = 1;  // Of the range from `lowest` to 2.
    bool row_for_each_output = false;

    Matrix rows_in(const Step& step) const {
      return whole.first_rows(row_for_each_output ? step.outputs : step.rows);
    }
  };

  Operand& replace(Matrix& argument, Role role, Memory use = Memory::Scratch) {
    argument = memory_.matrix_like(argument.first_rows(std::min(argument.rows, kTrialPositions)), use);
    return operands_.emplace_back(Operand{&argument, argument, role});
  }

  void replace(const float*& argument, int64_t count, float low, float high) {
    if (argument != nullptr) argument = memory_.floats(random_.between(count, low, high));
  }

  CacheView cache(int64_t entries, int64_t entry_bytes) {
    return {memory_.allocate(entries * entry_bytes, Memory::Cache), entry_bytes};
  }

  void replace_operands(AddNormArgs& a) {
    const int64_t width = a.out.cols;
    if (a.deferred_width > 0) {
      // The column after the last holds a sum of squares. With this width, it scales the rest by 0.7 to 2.
      a.deferred_width = 1;
      ++a.delta.cols;
      replace(a.delta, Role::Input).lowest = 0.25F;
      --a.delta.cols;
    } else {
      replace(a.delta, Role::Input);
    }
    replace(a.residual, Role::Both);
    replace(a.out, Role::Output);
    replace(a.bias, width, -1, 1);
    replace(a.position_table, limits_.positions * width, -1, 1);
    replace(a.weight, width, 0.5F, 1.5F);
    replace(a.norm_bias, width, -1, 1);
  }

  void replace_operands(AttentionArgs& a) {
    replace(a.q, Role::Both);
    replace(a.k, Role::Input);
    replace(a.v, Role::Input);
    a.long_rotary_table = a.rotary_table;  // The stand-in is too short to have one, even if the model does.
    replace(a.rotary_table, limits_.positions * a.rotary_dim, -1, 1);
    replace(a.long_rotary_table, limits_.positions * a.rotary_dim, -1, 1);
    a.key_bias_stride = limits_.positions;
    replace(a.key_bias, a.heads * a.key_bias_stride, -2, 2);
    replace(a.sinks, a.heads, 0, 4);  // So that even late in a trial's prompt, a sink takes a good share.
    // A real window or cap would change nothing in so small a trial.
    a.window = std::min(a.window, kTrialWindow);
    a.score_cap = std::min(a.score_cap, 2.0F);
    // A larger scale would magnify the keys' rounding.
    a.scale = 1 / std::sqrt(static_cast<float>(a.head_dim));
    a.cache =
        cache(steps_.blocks[CacheKind::Pages], memory_.backend().memory().page_bytes(a.kv_heads, a.head_dim));
  }

  void replace_operands(ConvArgs& a) {
    replace(a.in, Role::Input);
    replace(a.out, Role::Output);
    replace(a.weight, a.taps * a.in.cols, -1, 1);
    replace(a.bias, a.in.cols, -1, 1);
    a.window = cache(steps_.blocks[CacheKind::Slots], state_bytes(a.taps - 1, a.in.cols));
  }

  // In the scans, steps are large and decay is slow, so that the state makes up most of the result.
  void replace_operands(SelectiveScanArgs& a) {
    for (Matrix* input : {&a.x, &a.z, &a.dt_low, &a.b, &a.c}) replace(*input, Role::Input);
    replace(a.out, Role::Output);
    const MatrixShape shape = a.dt_weight.shape;
    a.dt_weight = memory_.weights({shape, 1 / std::sqrt(static_cast<float>(shape.cols)), random_}, shape);
    replace(a.dt_bias, a.x.cols, -2, 0);
    replace(a.a, a.b.cols * a.x.cols, -1, -0.03F);
    replace(a.d, a.x.cols, 0.5F, 1.5F);
    a.state = cache(steps_.blocks[CacheKind::Slots], state_bytes(a.b.cols, a.x.cols));
  }

  void replace_operands(SsdScanArgs& a) {
    for (Matrix* input : {&a.x, &a.z, &a.dt, &a.b, &a.c}) replace(*input, Role::Input);
    replace(a.out, Role::Output);
    replace(a.dt_bias, a.heads, -2, 0);
    replace(a.a, a.heads, -1, -0.03F);
    replace(a.d, a.heads, 0.5F, 1.5F);
    a.state = cache(steps_.blocks[CacheKind::Slots], a.heads * state_bytes(a.state_size, a.head_dim));
  }

  void replace_operands(DeltaScanArgs& a) {
    // These lean one way, or else they would be nearly orthogonal, and no token would correct another.
    for (Matrix* input : {&a.q, &a.k}) replace(*input, Role::Input).lowest = -1;
    // With unit keys and queries, only large values give results of about 1, which the comparison expects.
    replace(a.v, Role::Input).scale = std::exp2(std::floor(std::log2(static_cast<float>(a.key_dim)) / 2));
    for (Matrix* input : {&a.dt, &a.beta}) replace(*input, Role::Input);
    replace(a.out, Role::Output);
    replace(a.dt_bias, a.heads, -4, -1);
    replace(a.a, a.heads, -1, -0.03F);
    a.state = cache(steps_.blocks[CacheKind::Slots], a.heads * state_bytes(a.key_dim, a.value_dim));
  }

  void replace_operands(GateArgs& a) {
    replace(a.x, Role::Both);
    replace(a.gate, Role::Input);
  }

  void replace_operands(GroupNormArgs& a) {
    replace(a.x, Role::Both);
    replace(a.weight, a.x.cols, 0.5F, 1.5F);
    if (a.scope == GroupNormScope::Deferred) replace(a.sums, Role::Output);
    if (a.scope == GroupNormScope::AllRanks) replace(a.sums, Role::Output, Memory::Collective);
  }

  void replace_operands(GatherArgs& a) {
    replace(a.in, Role::Input);
    replace(a.out, Role::Output).row_for_each_output = true;
  }

  static void call(Ops& ops, const Step& step, const AddNormArgs& args) { ops.add_norm(step, args); }
  static void call(Ops& ops, const Step& step, const AttentionArgs& args) { ops.attention(step, args); }
  static void call(Ops& ops, const Step& step, const ConvArgs& args) { ops.causal_conv(step, args); }
  static void call(Ops& ops, const Step& step, const SelectiveScanArgs& args) {
    ops.selective_scan(step, args);
  }
  static void call(Ops& ops, const Step& step, const SsdScanArgs& args) { ops.ssd_scan(step, args); }
  static void call(Ops& ops, const Step& step, const DeltaScanArgs& args) { ops.delta_scan(step, args); }
  static void call(Ops& ops, const Step&, const GateArgs& args) { ops.gate(args); }
  static void call(Ops& ops, const Step&, const GroupNormArgs& args) { ops.group_norm(args); }
  static void call(Ops& ops, const Step& step, const GatherArgs& args) { ops.gather_rows(step, args); }

  SequenceOpCall call_;
  const StepLimits& limits_;
  const TrialSteps& steps_;
  RandomValues random_{0};
  TrialMemory memory_;
  std::vector<Operand> operands_;
};

double cache_tolerance(KvType type) {
  return type == KvType::Fp8 ? kFp8CacheTolerance : tolerance_for(dtype_of(type));
}

}  // namespace

double try_sequence_op(const TrialSetting& setting, const SequenceOpCall& call) {
  Workload workload = setting.workload;
  StepLimits& limits = workload.limits;
  for (int64_t* limit : {&limits.rows, &limits.runs, &limits.outputs, &limits.samples})
    *limit = std::min(*limit, kTrialPositions);
  workload.gemms.clear();
  if (const auto* scan = std::get_if<SelectiveScanArgs>(&call)) workload.gemms = {scan->dt_weight.shape};
  setting.gpu.prepare(workload);
  setting.cpu.prepare(workload);

  const bool attends = std::holds_alternative<AttentionArgs>(call);
  // Three sequences are padded to four when they are replayed.
  TrialSteps steps = make_trial_steps(limits, attends, {0, workload.vocab}, 3, kTrialWindow);
  // A GPU gives this scan wider blocks for many prompts, and reuses their buffers only after 128 tokens.
  if (std::holds_alternative<DeltaScanArgs>(call)) {
    const std::vector<TrialStep> prompts = make_prompt_steps(limits, {0, workload.vocab});
    steps.steps.insert(steps.steps.begin(), prompts.begin(), prompts.end());
  }
  OpCopy on_gpu(setting.gpu, call, limits, steps);
  OpCopy on_cpu(setting.cpu, call, limits, steps);
  Comparison comparison(std::max(tolerance_for(setting.gpu.info().dtype),
                                 attends ? cache_tolerance(setting.gpu.info().kv_type) : 0),
                        setting.ranks);
  for (const TrialStep& step : steps.steps) {
    setting.gpu.variants().forget_kernels();
    const auto found = on_gpu.run(step);
    const auto expected = on_cpu.run(step);
    for (size_t i = 0; i < found.size(); ++i)
      comparison.compare_rows(found[i].first, expected[i].first, found[i].second);
    comparison.end_step(step.description());
  }
  return comparison.share_of_tolerance();
}

}  // namespace lockstep
