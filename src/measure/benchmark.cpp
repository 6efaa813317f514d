#include "measure/benchmark.h"

#include <algorithm>
#include <random>

#include "core/error.h"

namespace lockstep {
namespace {

double sum_of(const std::vector<OpCost>& ops, double OpCost::* field) {
  double sum = 0;
  for (const OpCost& op : ops) sum += op.*field;
  return sum;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

std::vector<OpCost> per_token(const OpProfiler& profiler) {
  std::vector<OpCost> ops = profiler.costs();
  for (OpCost& op : ops) {
    for (double* total : {&op.seconds, &op.bytes, &op.flops, &op.integer_flops}) *total /= profiler.tokens();
  }
  return ops;
}

struct PassTimes {
  double seconds = 0;
  double decode_tokens_per_s = 0;
};

class Passes {
 public:
  Passes(Session& session, Engine& engine, const BenchmarkShape& shape)
      : session_(session), engine_(engine), shape_(shape) {}

  // Decode is timed while the batch is full and holds no prompt: from when every request has its first token
  // until one request ends. If one has already ended by then, it is timed until all have.
  PassTimes run(int64_t requests, int64_t output_length, OpProfiler* prefill = nullptr,
                OpProfiler* decode = nullptr) {
    const int64_t prefilled_before = engine_.stats().prefilled_requests;
    int64_t finished = 0;
    for (int64_t i = 0; i < requests; ++i) {
      engine_.submit(random_request(shape_.prompt_length_of(i), output_length), [&finished](Result&& result) {
        if (!result.error.empty()) fail("the benchmark's request failed: {}", result.error);
        ++finished;
      });
    }
    const double start = now_seconds();
    session_.runner().profile_with(prefill);
    while (engine_.stats().prefilled_requests - prefilled_before < requests) engine_.step();

    session_.runner().profile_with(decode);
    const double decode_start = now_seconds();
    const int64_t generated_before = engine_.stats().generated_tokens;
    const int64_t last = finished == 0 ? 1 : requests;
    while (finished < last) engine_.step();
    const double rate =
        (engine_.stats().generated_tokens - generated_before) / (now_seconds() - decode_start);

    session_.runner().profile_with(nullptr);
    while (!engine_.idle()) engine_.step();
    return {now_seconds() - start, rate};
  }

 private:
  Request random_request(int64_t prompt_length, int64_t output_length) {
    Request request{Tokens(prompt_length),
                    {.max_tokens = output_length, .temperature = 0, .ignore_eos = true}};
    for (int32_t& token : request.prompt) token = static_cast<int32_t>(random_() % session_.info().vocab);
    return request;
  }

  Session& session_;
  Engine& engine_;
  const BenchmarkShape& shape_;
  std::mt19937 random_;
};

}  // namespace

double PhaseReport::share_of_floor(const Ceilings& ceilings) const {
  double seconds = 0;
  for (const OpCost& op : ops) seconds += op.floor_seconds(ceilings);
  return seconds * tokens_per_s;
}

double PhaseReport::bytes_per_s() const { return sum_of(ops, &OpCost::bytes) * tokens_per_s; }

double PhaseReport::share_of_matmul_rate(const Ceilings& ceilings) const {
  double seconds = 0;
  for (const OpCost& op : ops) seconds += op.matmul_seconds(ceilings);
  return seconds * tokens_per_s;
}

BenchmarkReport run_benchmark(World& world, Session& session, const BenchmarkShape& shape) {
  BenchmarkReport report;
  session.memory_plan();
  world.all().barrier("the other ranks to start the benchmark");
  report.ceilings = session.backend().tuner().measure_ceilings();
  session.run([&](Engine& engine) {
    Passes passes(session, engine, shape);
    // The profiled passes also warm up: they touch the weights and the cache.
    OpProfiler prefill_ops(session.backend());
    OpProfiler decode_ops(session.backend());
    passes.run(shape.batch, shape.output_length, nullptr, &decode_ops);
    passes.run(shape.batch, 1, &prefill_ops);
    report.prefill.ops = per_token(prefill_ops);
    report.decode.ops = per_token(decode_ops);
    // A GPU records each size of decode step as a graph on first use, but not while it is profiled. One more
    // pass makes those recordings before the timing starts.
    if (session.backend().info().capabilities.replays_steps) passes.run(shape.batch, shape.output_length);

    const int64_t requests = shape.requests > 0 ? shape.requests : shape.batch;
    const int64_t prompt_tokens = shape.prompt_length_of(0) + (shape.batch - 1) * shape.prompt_length;
    std::vector<double> prefill;
    std::vector<double> decode;
    std::vector<double> output;
    for (int64_t repeat = 0; repeat < shape.repeats; ++repeat) {
      prefill.push_back(prompt_tokens / passes.run(shape.batch, 1).seconds);
      PassTimes times = passes.run(shape.batch, shape.output_length);
      decode.push_back(times.decode_tokens_per_s);
      if (requests != shape.batch) times = passes.run(requests, shape.output_length);
      output.push_back(requests * shape.output_length / times.seconds);
    }
    report.prefill.tokens_per_s = median(prefill);
    report.decode.tokens_per_s = median(decode);
    report.output_tokens_per_s = median(output);
  });
  // A busy host may have lowered the first measurement of the ceilings, which would flatter the run, so
  // measure again and keep the higher. Not on a GPU, where the cache may have taken the memory for that.
  if (!session.backend().info().capabilities.own_memory) {
    const Ceilings after = session.backend().tuner().measure_ceilings();
    report.ceilings = {std::max(report.ceilings.read_bytes_per_s, after.read_bytes_per_s),
                       std::max(report.ceilings.matmul_flops, after.matmul_flops),
                       std::max(report.ceilings.integer_matmul_ops, after.integer_matmul_ops)};
  }
  return report;
}

}  // namespace lockstep
