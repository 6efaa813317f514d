#pragma once

#include "cli/program.h"
#include "engine/run_options.h"

namespace lockstep {

void add_device_flag(Command& command, RunOptions& options);

// --device, --dtype, --kv-dtype, --quantize, --threads and --deterministic.
void add_device_flags(Command& command, RunOptions& options);

void add_revision_flag(Command& command, std::string& revision);
void add_lora_flag(Command& command, std::string& lora);

// --model, or --preset with --layers. After parsing, check that exactly one was given.
void add_model_or_preset_flags(Command& command, RunOptions& options);
void require_model_or_preset(const RunOptions& options);
void add_tokenizer_flag(Command& command, RunOptions& options);

// The device flags, and those for the rank layout, memory, batching, the profile and the watchdog.
void add_run_flags(Command& command, RunOptions& options);
void add_speculation_flag(Command& command, RunOptions& options);

// "12G", "512MiB", "1.5 GB" or plain bytes. K, M, G and T are powers of 1000; KiB and so on, of 1024.
int64_t parse_size(const std::string& text);

}  // namespace lockstep
