#include "convert/convert.h"

#include "checkpoint/hub.h"
#include "checkpoint/shards/shards.h"
#include "cli/run_flags.h"
#include "commands.h"
#include "models/loading/adapter.h"

namespace lockstep {
namespace {

struct Arguments {
  std::string source;
  std::string revision;
  std::string lora;
  std::string output_dir;
  std::string tokenizer;
  int64_t ranks = 1;
  ConvertOptions options;
};

void convert(Arguments& args) {
  ConvertOptions& options = args.options;
  const ModelFolders folders = resolve_model_and_adapter(args.source, args.revision, args.lora, Fetch::Model);
  options.source = folders.model;
  options.adapter = folders.adapter;
  options.output_dir = args.output_dir;
  options.ranks = static_cast<int>(args.ranks);
  if (!args.tokenizer.empty()) {
    options.tokenizer =
        resolve_model(args.tokenizer, Fetch::Tokenizer, args.tokenizer == args.source ? args.revision : "");
    options.tokenizer_name = args.tokenizer;
  }
  convert_checkpoint(options);
}

}  // namespace

void add_convert(Command& root) {
  const auto args = std::make_shared<Arguments>();
  Command command = root.subcommand(
      {"convert", "Split a checkpoint into one checksummed shard for each rank",
       "lockstep convert --ckpt-dir openai-community/gpt2 --output-dir models/gpt2 --n-inference-gpus 2"});
  command.text("--ckpt-dir", "M", "A checkpoint folder or a hub name", args->source,
               Command::Count::Required);
  add_revision_flag(command, args->revision);
  add_lora_flag(command, args->lora);
  command.text("--output-dir", "DIR", "The shards go to DIR/N-gpu", args->output_dir,
               Command::Count::Required);
  command.integer("--n-inference-gpus", "How many ranks to split it for (default 1)", args->ranks, 1,
                  kMaxShardRanks);
  command.option("--dtype", "auto|fp32|fp16|bf16",
                 "Of the stored matrices; the default, auto, keeps the source's",
                 [args](const std::string& name) { args->options.dtype = dtype_named(name); });
  command.option("--quantize", "int8|int4", "Store smaller weights (default: as the source has them)",
                 [args](const std::string& name) { args->options.quantization = quantization_named(name); });
  command.text("--tokenizer", "M", "The tokenizer to store, for a checkpoint that ships none",
               args->tokenizer);
  command.flag("--overwrite", "Replace DIR/N-gpu if it is not empty", args->options.overwrite);
  command.action([args](World& world) {
    world.on_first_rank([&] { convert(*args); });
    return kExitDone;
  });
}

}  // namespace lockstep
