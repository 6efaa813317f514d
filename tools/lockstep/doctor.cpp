#include "cli/run_flags.h"
#include "commands.h"
#include "core/error.h"
#include "engine/runtime/session.h"
#include "measure/diagnosis.h"
#include "measure/layout_advice.h"

namespace lockstep {
namespace {

struct Arguments {
  RunOptions run;
  Cluster cluster;
};

int doctor(World& world, const Arguments& args) {
  const bool asks_layouts = args.cluster.gpus > 0 || args.cluster.bytes_each > 0;
  if (asks_layouts || !(args.run.model + args.run.preset).empty()) require_model_or_preset(args.run);
  if (!asks_layouts) {
    diagnose(world, args.run, print);
    return kExitDone;
  }
  if (args.cluster.gpus == 0 || args.cluster.bytes_each == 0) fail_usage("give both --gpus and --gpu-memory");
  const std::unique_ptr<ModelSource> source = open_source(world, args.run, 1);
  if (world.rank() == 0) print(advise_layouts(*source, args.run, args.cluster));
  return kExitDone;
}

}  // namespace

void add_doctor(Command& root) {
  const auto args = std::make_shared<Arguments>();
  Command command = root.subcommand(
      {"doctor", "Show devices, versions, rank placement and the memory plan, and test the GPU",
       "mpirun -n 2 lockstep doctor --model models/gpt2"});
  add_model_or_preset_flags(command, args->run);
  command.heading("Layouts that would fit other GPUs");
  command.integer("--gpus", "How many", args->cluster.gpus, 1, 4096);
  command.option("--gpu-memory", "SIZE", "Of each, such as 24G",
                 [args](const std::string& size) { args->cluster.bytes_each = parse_size(size); });
  command.number("--gpu-bandwidth", "GB/s, for the estimate (default: an H100's)",
                 args->cluster.gigabytes_per_s, 1, 1e6);
  command.number("--gpu-tflops", "Matmul rate, for the estimate (default: an H100's)",
                 args->cluster.teraflops, 0.1, 1e6);
  add_run_flags(command, args->run);
  command.action([args](World& world) { return doctor(world, *args); });
}

}  // namespace lockstep
