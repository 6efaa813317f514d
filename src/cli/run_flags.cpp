#include "cli/run_flags.h"

#include <charconv>
#include <cmath>

#include "core/error.h"

namespace lockstep {

int64_t parse_size(const std::string& text) {
  double amount = 0;
  std::string unit;
  for (const char* c = std::from_chars(text.data(), text.data() + text.size(), amount).ptr; *c != '\0'; ++c) {
    if (*c != ' ') unit += static_cast<char>(std::toupper(static_cast<unsigned char>(*c)));
  }
  if (unit.ends_with('B')) unit.pop_back();
  const size_t power = unit.empty() ? std::string::npos : std::string_view("KMGT").find(unit[0]);
  if (power != std::string::npos) {
    const bool binary = unit.substr(1) == "I";
    amount *= std::pow(binary ? 1024 : 1000, power + 1);
    unit.erase(0, binary ? 2 : 1);
  }
  if (!unit.empty() || !(amount >= 1 && amount < 1e18)) {
    fail("expected a size such as 12G or 512MiB, found \"{}\"", excerpt(text));
  }
  return static_cast<int64_t>(amount);
}

void add_device_flag(Command& command, RunOptions& options) {
  command.option("--device", "auto|cuda|cpu", "Default: auto, which takes a usable GPU, else the CPU",
                 [&](const std::string& name) { options.device = device_named(name); });
}

void add_device_flags(Command& command, RunOptions& options) {
  command.heading("Device");
  add_device_flag(command, options);
  command.option("--dtype", "auto|fp32|fp16|bf16",
                 "Of weights and activations (default: auto, which is bf16 for a model stored so, else fp16)",
                 [&](const std::string& name) { options.dtype = dtype_named(name); });
  command.option("--quantize,-q,--quantization", "int8|int4|fp8", "Smaller weights (default: as stored)",
                 [&](const std::string& name) { options.quantization = quantization_named(name); });
  command.option("--kv-dtype,--kv-cache-dtype", "fp32|fp16|bf16|fp8",
                 "Of the attention cache (default: what suits --dtype and the model)",
                 [&](const std::string& name) { options.kv_type = kv_type_named(name); });
  command.integer("--threads", "Per rank (default: its share of the cores)", options.threads, 1, 1024);
  command.flag("--deterministic", "On a GPU, make results independent of batching, as they are on the CPU",
               options.deterministic);
}

void add_revision_flag(Command& command, std::string& revision) {
  command.text("--revision", "NAME", "A hub model's branch, tag or commit (default: main)", revision);
}

void add_lora_flag(Command& command, std::string& lora) {
  command.option("--lora", "DIR", "A peft LoRA adapter to merge: a folder or a hub name",
                 [&lora](const std::string& name) {
                   // As from a shell variable that is not set. The base model would run in its place.
                   if (name.empty()) fail("expected a folder or a hub name, found nothing");
                   lora = name;
                 });
}

void add_model_or_preset_flags(Command& command, RunOptions& options) {
  command.text("--model", "M", "A checkpoint folder or a hub name", options.model);
  add_revision_flag(command, options.revision);
  add_lora_flag(command, options.lora);
  command.text(
      "--preset", "NAME",
      "Random weights: gptj-6b, mamba-130m, mamba-1.4b, mamba-2.8b, mamba2-2.7b, llama2-7b, llama3-8b, "
      "llama3.1-8b, qwen3-0.6b, qwen3-30b-a3b, qwen3.5-0.8b, gpt-oss-20b, gemma3-1b or smollm2-135m",
      options.preset);
  command.integer("--layers", "Shortens a preset (default: all of its layers)", options.preset_layers, 1,
                  1024);
}

void add_tokenizer_flag(Command& command, RunOptions& options) {
  command.text("--tokenizer", "M", "A folder or a hub name (default: the model's own)", options.tokenizer);
}

void require_model_or_preset(const RunOptions& options) {
  if (options.model.empty() == options.preset.empty()) fail_usage("give either --model or --preset");
  if (!options.revision.empty() && options.model.empty()) fail_usage("--revision needs a --model");
  if (!options.lora.empty() && options.model.empty()) fail_usage("--lora needs a --model");
  if (options.preset_layers > 0 && options.preset.empty()) fail_usage("--layers shortens only a --preset");
}

void add_speculation_flag(Command& command, RunOptions& options) {
  command.option("--speculate", "auto|on|off",
                 "Run guessed tokens ahead, which changes no result (default: auto, in steps where it pays)",
                 [&](const std::string& name) { options.speculation = speculation_named(name); });
}

void add_run_flags(Command& command, RunOptions& options) {
  add_device_flags(command, options);
  command.heading("Ranks, memory and batching");
  command.integer("--tp", "Ranks that split each layer (default: those left over)", options.tensor_ranks, 1,
                  4096);
  command.integer("--pp", "Pipeline stages, each with a share of the layers (default 1)", options.stages, 1,
                  4096);
  command.integer("--dp", "Replicas of the model, each with a share of the requests (default 1)",
                  options.replicas, 1, 4096);
  command.integer("--max-batch,--max-num-seqs",
                  "Sequences in flight (default: 64 on a CPU and 768 on a GPU, or what fits)",
                  options.max_batch, 1, 16384);
  command.integer("--step-tokens,--max-num-batched-tokens",
                  "Tokens in one step (default: 512 on a CPU and 4096 on a GPU, or what fits)",
                  options.step_tokens, 1, 65536);
  command.option("--memory-limit", "SIZE", "Per rank, such as 12G (default and limit: most of what is free)",
                 [&](const std::string& size) { options.memory_limit = parse_size(size); });
  command.flag("--no-prefix-reuse,--no-enable-prefix-caching",
               "Compute shared prefixes again for each prompt", options.prefix_reuse, false);
  command.flag("--fixed-batches", "Start no sequence until the whole batch has ended", options.fixed_batches);
  command.text("--gemm-profile", "FILE", "A profile from lockstep tune", options.gemm_profile);
  command.number("--watchdog", "Seconds of waiting that end a stalled job; 0 never does (default 600)",
                 options.watchdog_seconds, 0, 1e9);
}

}  // namespace lockstep
