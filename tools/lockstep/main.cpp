#include "commands.h"

int main(int argc, char** argv) {
  using namespace lockstep;
  const About about{
      "lockstep", "Batch text generation with a model split across GPUs or CPU ranks.",
      "mpirun -q -n 2 lockstep generate --model openai-community/gpt2 --prompt \"My cat wrote\""};
  return run_program(argc, argv, about, [](Command& root) {
    add_generate(root);
    add_perplexity(root);
    add_merge(root);
    add_convert(root);
    add_tune(root);
    add_bench(root);
    add_doctor(root);
  });
}
