#include "job/merge.h"

#include "commands.h"
#include "core/log.h"

namespace lockstep {
namespace {

struct Arguments {
  std::string output;
  std::vector<std::string> parts;
  bool overwrite = false;
};

int merge(World& world, const Arguments& args) {
  Tally tally;
  world.on_first_rank([&] {
    tally = merge_parts(args.output, args.parts, args.overwrite ? IfExists::Overwrite : IfExists::Refuse);
    tally.log();
    log::info("done: {} results, {} errors", tally.results, tally.errors);
  });
  return tally.errors > 0 ? kExitSomeRequestsFailed : kExitDone;
}

}  // namespace

void add_merge(Command& root) {
  const auto args = std::make_shared<Arguments>();
  Command command = root.subcommand({.name = "merge",
                                     .summary = "Join the outputs of generate --shard, in the input's order",
                                     .example = "lockstep merge results.jsonl part-*.jsonl",
                                     .own_exit_status = "3 done, but some requests have an error record"});
  command.text("OUT", "FILE", "The merged results. - is standard output", args->output,
               Command::Count::Required);
  command.option(
      "PART", "FILE", "The output of each shard, in any order, with its .resume file beside it",
      [args](const std::string& name) { args->parts.push_back(name); }, Command::Count::Rest);
  command.flag("--overwrite", "Replace OUT if it exists", args->overwrite);
  command.action([args](World& world) { return merge(world, *args); });
}

}  // namespace lockstep
