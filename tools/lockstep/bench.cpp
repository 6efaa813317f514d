#include <algorithm>
#include <nlohmann/json.hpp>
#include "cli/run_flags.h"

#include "commands.h"
#include "core/error.h"
#include "core/json.h"
#include "measure/benchmark.h"

namespace lockstep {
namespace {

struct Arguments {
  RunOptions run;
  BenchmarkShape shape;
  bool json = false;
};

void add_phase(const std::string& name, const PhaseReport& phase, const Ceilings& ceilings,
               OrderedJson& json) {
  json[name + "_tokens_per_s"] = phase.tokens_per_s;
  json[name + "_share_of_floor"] = phase.share_of_floor(ceilings);
  json[name + "_share_of_read_bandwidth"] = phase.bytes_per_s() / ceilings.read_bytes_per_s;
  json[name + "_share_of_matmul_rate"] = phase.share_of_matmul_rate(ceilings);
  OrderedJson& ops = json[name + "_ops"] = OrderedJson::array();
  for (const OpCost& op : phase.ops) {
    ops.push_back({{"op", op.name},
                   {"seconds_per_token", op.seconds},
                   {"floor_seconds_per_token", op.floor_seconds(ceilings)},
                   {"flops_per_token", std::llround(op.flops)}});
  }
}

std::string as_json(const BenchmarkReport& report, const BenchmarkShape& shape, Session& session) {
  const DeviceInfo& device = session.backend().info();
  const MemoryPlan& plan = session.memory_plan();
  OrderedJson json = {{"model", session.options().model + session.options().preset},
                      {"device", device.description},
                      {"dtype", name_of(device.dtype)},
                      {"quantize", session.info().quantization_under(plan.layout.quantization)},
                      {"ranks", session.layout().sizes().tensor},
                      {"batch", shape.batch},
                      {"prompt_len", shape.prompt_length},
                      {"gen_len", shape.output_length},
                      {"requests", shape.requests > 0 ? shape.requests : shape.batch},
                      {"output_tokens_per_s", report.output_tokens_per_s},
                      {"read_bytes_per_s", report.ceilings.read_bytes_per_s},
                      {"matmul_flops", report.ceilings.matmul_flops},
                      {"integer_matmul_ops", report.ceilings.integer_matmul_ops},
                      {"weight_bytes", plan.needs.weight_bytes},
                      {"cache_bytes", plan.cache_bytes()},
                      {"scratch_bytes", plan.scratch_bytes()}};
  add_phase("prefill", report.prefill, report.ceilings, json);
  add_phase("decode", report.decode, report.ceilings, json);
  return json_line(json) + "\n";
}

std::string phase_text(const char* name, const PhaseReport& phase, const Ceilings& ceilings) {
  std::string text = fmt::format(
      "\n{}: {:.1f} tokens/s; {:.0f}% of its floor's speed, {:.0f}% of read bandwidth, {:.0f}% of the matmul "
      "rate\n",
      name, phase.tokens_per_s, 100 * phase.share_of_floor(ceilings),
      100 * phase.bytes_per_s() / ceilings.read_bytes_per_s, 100 * phase.share_of_matmul_rate(ceilings));
  text += fmt::format("  {:<26}{:>12}{:>12}{:>12}\n", "op, timed alone", "us/token", "floor", "floor/time");
  for (const OpCost& op : phase.ops) {
    text += fmt::format("  {:<26}{:>12.2f}{:>12.2f}{:>11.0f}%\n", op.name, op.seconds * 1e6,
                        op.floor_seconds(ceilings) * 1e6, 100 * op.floor_seconds(ceilings) / op.seconds);
  }
  return text;
}

std::string as_text(const BenchmarkReport& report) {
  const double integer_ops = report.ceilings.integer_matmul_ops;
  return fmt::format(
      "ceilings of one rank: {:.1f} GB/s read, {:.0f} GFLOP/s{}\n{}{}\nwhole job: {:.1f} output tokens/s\n",
      report.ceilings.read_bytes_per_s / 1e9, report.ceilings.matmul_flops / 1e9,
      integer_ops > 0 ? fmt::format(", {:.0f} GOP/s in integers", integer_ops / 1e9) : "",
      phase_text("prefill", report.prefill, report.ceilings),
      phase_text("decode", report.decode, report.ceilings), report.output_tokens_per_s);
}

int bench(World& world, Arguments& args) {
  RunOptions& run = args.run;
  require_model_or_preset(run);
  if (run.stages * run.replicas > 1)
    fail_usage("bench measures tensor ranks only; time --pp and --dp with generate --summary");
  if (run.max_batch == 0) run.max_batch = args.shape.batch;
  run.max_length =
      std::max(args.shape.prompt_length, args.shape.first_prompt_length) + args.shape.output_length;
  run.load_tokenizer = false;
  run.prefix_reuse = false;
  run.speculation = Speculation::Off;
  Session session(world, run);
  const BenchmarkReport report = run_benchmark(world, session, args.shape);
  if (world.rank() == 0) print(args.json ? as_json(report, args.shape, session) : as_text(report));
  return kExitDone;
}

}  // namespace

void add_bench(Command& root) {
  const auto args = std::make_shared<Arguments>();
  Command command =
      root.subcommand({"bench", "Measure prefill and decode against this machine's ceilings",
                       "lockstep bench --preset mamba-130m --batch 1 --prompt-len 128 --gen-len 32"});
  add_model_or_preset_flags(command, args->run);
  command.integer("--batch", "Sequences in flight (default 1)", args->shape.batch, 1, 16384);
  command.integer("--prompt-len", "Tokens in each prompt (default 128)", args->shape.prompt_length, 1,
                  1 << 24);
  command.integer("--first-prompt-len",
                  "Tokens in the first prompt, to time one long sequence among short ones",
                  args->shape.first_prompt_length, 1, 1 << 24);
  command.integer("--gen-len", "Tokens to generate for each (default 32)", args->shape.output_length, 1,
                  1 << 24);
  command.integer("--requests", "Queued for the whole-job figure (default: one batch)", args->shape.requests,
                  1, 1 << 20);
  command.integer("--repeats", "Timed runs, of which the median is reported (default 3)", args->shape.repeats,
                  1, 1000);
  command.flag("--json", "Print one JSON object", args->json);
  add_run_flags(command, args->run);
  command.action([args](World& world) { return bench(world, *args); });
}

}  // namespace lockstep
