#include "job/perplexity.h"

#include "cli/run_flags.h"
#include "commands.h"
#include "job_flags.h"

namespace lockstep {

void add_perplexity(Command& root) {
  struct Arguments {
    RunOptions run;
    PerplexityOptions perplexity;
  };
  const auto args = std::make_shared<Arguments>();
  Command command = root.subcommand(
      {.name = "perplexity",
       .summary = "Score documents of any length, and print a line of JSON for each and one for all",
       .example = "lockstep perplexity --model models/gpt2 --input book.txt",
       .own_exit_status = "3 done, but some documents have an error record"});
  add_model_or_preset_flags(command, args->run);
  add_tokenizer_flag(command, args->run);
  command.text("--input,-i", "FILE",
               "A text, or a .jsonl with a text in each line; either may be .gz or .zst. - is JSON Lines on "
               "standard input",
               args->perplexity.input, Command::Count::Required);
  command.integer("--window", "Tokens that the model reads at once (default: its length; 2048 for Mamba)",
                  args->perplexity.window, 1, 1 << 24);
  command.integer("--stride", "New tokens in each window after the first (default: the window)",
                  args->perplexity.stride, 1, 1 << 24);
  command.flag("--no-special-tokens", "Leave out what the tokenizer puts around a text, such as BOS",
               args->perplexity.add_special_tokens, false);
  add_progress_flag(command, args->perplexity.progress);
  add_run_flags(command, args->run);
  command.action([args](World& world) {
    require_model_or_preset(args->run);
    return run_perplexity(world, args->run, args->perplexity, print) > 0 ? kExitSomeRequestsFailed
                                                                         : kExitDone;
  });
}

}  // namespace lockstep
