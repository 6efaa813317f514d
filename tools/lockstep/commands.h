#pragma once

#include "cli/program.h"

// Each adds one subcommand of `lockstep`.
namespace lockstep {

void add_generate(Command& root);
void add_perplexity(Command& root);
void add_merge(Command& root);
void add_convert(Command& root);
void add_tune(Command& root);
void add_bench(Command& root);
void add_doctor(Command& root);

}  // namespace lockstep
