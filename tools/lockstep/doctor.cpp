#include "cli/run_flags.h"
#include "commands.h"
#include "core/error.h"
#include "engine/runtime/session.h"
#include "job/dry_run.h"
#include "job_flags.h"
#include "measure/diagnosis.h"
#include "measure/layout_advice.h"

namespace lockstep {
namespace {

struct Arguments {
  RunOptions run;
  Cluster cluster;
  JobOptions job;
  int64_t answer_tokens = 0;
};

int doctor(World& world, Arguments& args) {
  const bool asks_layouts = args.cluster.gpus > 0 || args.cluster.bytes_each > 0 || !args.job.input.empty();
  args.run.weight_files = asks_layouts ? WeightFiles::Ignored : WeightFiles::CheckedIfThere;
  if (asks_layouts || !(args.run.model + args.run.preset).empty()) require_model_or_preset(args.run);
  if (!asks_layouts) {
    diagnose(world, args.run, print);
    return kExitDone;
  }
  if (args.cluster.gpus == 0 || args.cluster.bytes_each == 0) fail_usage("give both --gpus and --gpu-memory");
  const std::unique_ptr<ModelSource> source = open_source(world, args.run, 1);
  std::optional<JobSize> job;
  if (!args.job.input.empty()) job = size_job(world, args.run, *source, args.job, args.answer_tokens, print);
  if (world.rank() == 0) print(advise_layouts(*source, args.run, args.cluster, job));
  return kExitDone;
}

}  // namespace

void add_doctor(Command& root) {
  const auto args = std::make_shared<Arguments>();
  Command command = root.subcommand(
      {"doctor",
       "Show devices, versions, rank placement and the memory plan, and test the GPU; or plan a job for "
       "other GPUs. It downloads no weights",
       "lockstep doctor --model models/gpt2 --gpus 8 --gpu-memory 80GiB --input requests.jsonl"});
  add_model_or_preset_flags(command, args->run);
  command.heading("Layouts that would fit other GPUs");
  command.integer("--gpus", "How many", args->cluster.gpus, 1, 4096);
  command.option("--gpu-memory", "SIZE", "Of each, such as 24G",
                 [args](const std::string& size) { args->cluster.bytes_each = parse_size(size); });
  command.number("--gpu-bandwidth", "GB/s of its memory (default 3000, an H100's)",
                 args->cluster.gigabytes_per_s, 1, 1e6);
  command.number("--gpu-tflops", "Its matmul rate in 16 bits (default 798, an H100's)",
                 args->cluster.teraflops, 0.1, 1e6);
  command.number("--gpu-link", "GB/s between the GPUs of a host (default 360, NVLink's; about 25 over PCIe)",
                 args->cluster.link_gigabytes_per_s, 0.1, 1e6);
  command.integer("--gpus-per-host", "Default 8", args->cluster.gpus_per_host, 1, 4096);
  command.text("--input", "FILE", "A job's requests, to recommend one layout and estimate its hours",
               args->job.input);
  command.integer("--answer-tokens",
                  "The usual length of an answer (default: max_tokens, or 256 in a chat without it)",
                  args->answer_tokens, 1, 1 << 30);
  add_tokenizer_flag(command, args->run);
  add_request_flags(command, args->job);
  add_run_flags(command, args->run);
  command.action([args](World& world) { return doctor(world, *args); });
}

}  // namespace lockstep
