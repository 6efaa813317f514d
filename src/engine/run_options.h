#pragma once

#include <optional>
#include <string>

#include "models/loading/model_source.h"
#include "parallel/watchdog.h"

namespace lockstep {

enum class Device { Auto, Cuda, Cpu };

enum class Speculation { Auto, On, Off };

// Only with the first are weights downloaded, and may the model be loaded.
enum class WeightFiles { Needed, CheckedIfThere, Ignored };

inline constexpr std::pair<const char*, KvType> kKvTypeNames[] = {
    {"fp32", KvType::F32}, {"fp16", KvType::F16}, {"bf16", KvType::BF16}, {"fp8", KvType::Fp8}};

constexpr const char* name_of(KvType type) { return kKvTypeNames[static_cast<int>(type)].first; }

// How to load and run a model. A count of 0 takes the default that fits the machine.
struct RunOptions {
  std::string model;     // A folder or a hub name. Unused if `preset` is set.
  std::string revision;  // Of a hub model; empty for main.
  std::string lora;      // An adapter, as a folder or a hub name; empty for none.
  std::string preset;
  int64_t preset_layers = 0;
  std::optional<JsonObject> fallback_config;  // As in OpenOptions.
  std::string tokenizer;                      // A folder or a hub name; empty for the model's own.
  WeightFiles weight_files = WeightFiles::Needed;
  bool load_tokenizer = true;  // False for a program that handles only ids.

  Device device = Device::Auto;
  std::optional<DType> dtype;
  Quantization quantization = Quantization::None;
  std::optional<KvType> kv_type;
  int64_t threads = 0;
  bool deterministic = false;

  int64_t tensor_ranks = 0;
  int64_t stages = 1;
  int64_t replicas = 1;

  int64_t max_batch = 0;
  int64_t step_tokens = 0;
  int64_t max_length = 0;  // Of prompt plus output, where the caller knows it: saves memory.
  bool user_set_max_length = false;
  int64_t memory_limit = 0;
  double memory_share = 1;  // Of the free memory; it too can only lower the default.
  bool prefix_reuse = true;
  bool fixed_batches = false;
  Speculation speculation = Speculation::Auto;

  std::string gemm_profile;
  double watchdog_seconds = Watchdog::kDefaultLimit;
};

// These take the values of the flags, and throw an Error that lists them. "auto" gives no type.
Device device_named(const std::string& name);
std::optional<DType> dtype_named(const std::string& name);
std::optional<KvType> kv_type_named(const std::string& name);
Quantization quantization_named(const std::string& name);
Speculation speculation_named(const std::string& name);

}  // namespace lockstep
