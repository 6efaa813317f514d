#include "checkpoint/quantizers/scheme.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace lockstep {
namespace {

[[noreturn]] void refuse_format(const JsonObject& config, const std::string& key, std::string_view expected) {
  config.refuse(key, fmt::format("{}. {}", expected, kOtherFormatAdvice));
}

// An absent key counts as the first choice. Writers differ in the case of these words.
std::string one_of(const JsonObject& config, const std::string& key,
                   const std::vector<std::string>& choices) {
  std::string value = config.text(key, choices.front());
  std::ranges::transform(value, value.begin(), [](unsigned char c) { return std::tolower(c); });
  if (std::ranges::count(choices, value) > 0) return value;
  std::string expected = choices.front();
  for (size_t i = 1; i < choices.size(); ++i)
    expected += (i + 1 < choices.size() ? ", " : " or ") + choices[i];
  refuse_format(config, key, expected);
}

// For keys that add work of their own to a product, such as a rotation of its inputs.
void require_unset(const JsonObject& config, const std::string& key) {
  if (config.has(key) && !config.json().at(key).empty()) refuse_format(config, key, "null");
}

Quantization integer_element(const JsonObject& config, const std::string& key, bool may_be_8 = true) {
  const int64_t bits = config.size(key, 4);
  if (bits != 4 && (bits != 8 || !may_be_8)) refuse_format(config, key, may_be_8 ? "4 or 8 bits" : "4 bits");
  return bits == 4 ? Quantization::Int4 : Quantization::Int8;
}

// 0 for whole rows.
int64_t group_size(const JsonObject& config, const std::string& key, int64_t fallback) {
  const int64_t group = std::max<int64_t>(config.integer(key, fallback, -1, kMaxDimension), 0);
  if (group % kChunkCols != 0) refuse_format(config, key, fmt::format("a multiple of {}, or -1", kChunkCols));
  return group;
}

ScaleBlock block_size(const JsonObject& config, const std::string& key) {
  // Early releases of compressed-tensors wrote the usual size as text.
  if (config.has_text(key) && config.text(key) == "128x128") return {128, 128};
  const std::vector<int64_t> sizes = config.integers(key);
  const auto in_range = [](int64_t size) { return size > 0 && size <= kMaxDimension; };
  if (sizes.size() != 2 || !std::ranges::all_of(sizes, in_range) || sizes[1] % kChunkCols != 0)
    refuse_format(config, key, fmt::format("[rows, columns], with columns a multiple of {}", kChunkCols));
  return {sizes[0], sizes[1]};
}

QuantScheme packed_by_column(const JsonObject& config, Packing packing) {
  const bool awq = packing == Packing::Awq;
  const Quantization element = integer_element(config, config.has("w_bit") ? "w_bit" : "bits", !awq);
  const int64_t group = group_size(config, config.has("q_group_size") ? "q_group_size" : "group_size", 128);
  one_of(config, "pack_dtype", {"int32"});
  for (const char* key : {"rotation", "rotation_config", "spinquant_config", "activation", "adapter"})
    require_unset(config, key);
  return {awq ? "awq" : "gptq", packing, {{1, group}}, {element, group, DType::F16, true}};
}

QuantScheme read_awq(const JsonObject& config) {
  for (const char* key : {"version", "format", "checkpoint_format"}) one_of(config, key, {"gemm"});
  if (config.text("backend", "") == "llm-awq") refuse_format(config, "backend", "autoawq's gemm packing");
  return packed_by_column(config, Packing::Awq);
}

QuantScheme read_gptq(const JsonObject& config) {
  if (config.flag("is_marlin_format", false)) refuse_format(config, "is_marlin_format", "false");
  const std::string format =
      one_of(config, config.has("checkpoint_format") ? "checkpoint_format" : "format", {"gptq", "gptq_v2"});
  return packed_by_column(config, format == "gptq" ? Packing::Gptq : Packing::GptqV2);
}

QuantScheme read_auto_round(const JsonObject& config) {
  one_of(config, "data_type", {"int"});
  // Its writers have changed which packing no name stands for.
  const std::string key =
      config.has("backend") && !config.has("packing_format") ? "backend" : "packing_format";
  if (!config.has(key)) refuse_format(config, key, "the name of a packing");
  const std::string packing = config.text(key);
  const auto is = [&](const std::string& name) {
    return packing == "auto_round:" + name || packing == "auto_round:auto_" + name;
  };
  if (is("awq")) return packed_by_column(config, Packing::Awq);
  if (is("gptq")) return packed_by_column(config, Packing::Gptq);
  if (!is("gptqmodel") && packing != "auto_round")
    refuse_format(config, key, "one of auto-round's AWQ and GPTQ packings");
  return packed_by_column(config, Packing::GptqV2);
}

QuantScheme read_fp8(const JsonObject& config) {
  one_of(config, "fmt", {"e4m3"});
  if (!config.has("weight_block_size")) return {"fp8", Packing::ByRow, {{0, 0}, {1, 0}}, kFp8ByRow};
  const ScaleBlock block = block_size(config, "weight_block_size");
  return {"fp8", Packing::ByRow, {block}, {Quantization::Fp8, block.cols, DType::F32}};
}

ScaleBlock block_of_strategy(const JsonObject& weights) {
  // Without one, the package goes by group_size.
  const int64_t group = weights.integer("group_size", 0, -1, kMaxDimension);
  const std::string implied = group > 0 ? "group" : group < 0 ? "channel" : "tensor";
  const std::string strategy = weights.has("strategy")
                                   ? one_of(weights, "strategy", {"tensor", "channel", "group", "block"})
                                   : implied;
  if (strategy == "block") return block_size(weights, "block_structure");
  return {strategy == "tensor" ? 0 : 1, strategy == "group" ? group_size(weights, "group_size", -1) : 0};
}

QuantScheme read_compressed_tensors(const JsonObject& config) {
  const std::vector<std::string> formats = {"pack-quantized", "int-quantized", "float-quantized",
                                            "naive-quantized", "mixed-precision"};
  one_of(config.object("sparsity_config"), "format", {"dense"});
  require_unset(config, "transform_config");
  QuantScheme scheme{"compressed-tensors"};
  const JsonObject groups = config.object("config_groups");
  for (const std::string& name : groups.keys()) {
    const JsonObject group = groups.object(name);
    if (!group.has("weights")) continue;
    one_of(config, "format", formats);
    one_of(group, "format", formats);
    const JsonObject weights = group.object("weights");
    const bool fp8 = one_of(weights, "type", {"int", "float"}) == "float";
    if (fp8 && weights.size("num_bits", 8) != 8) refuse_format(weights, "num_bits", "8 for floats");
    const Quantization element = fp8 ? Quantization::Fp8 : integer_element(weights, "num_bits");
    scheme.blocks.push_back(block_of_strategy(weights));
    if (scheme.blocks.size() == 1)
      scheme.usual = {element, scheme.blocks[0].cols, DType::BF16, !weights.flag("symmetric", true)};
  }
  return scheme;
}

}  // namespace

std::optional<QuantScheme> read_quant_scheme(const JsonObject& model_config) {
  const std::string key =
      model_config.has("quantization_config") ? "quantization_config" : "compression_config";
  if (!model_config.has(key)) return std::nullopt;
  const JsonObject config = model_config.object(key);
  if (key == "compression_config")
    return read_compressed_tensors(config);  // That package's early name for it.
  if (!config.has("quant_method")) {
    const bool bitsandbytes = config.has("load_in_4bit") || config.has("load_in_8bit");
    fail("{}: {} {}, which Lockstep does not read. {}", config.origin(), key,
         bitsandbytes ? "is that of bitsandbytes" : "has no quant_method. That may be MLX's format",
         kOtherFormatAdvice);
  }
  if (config.has_text("quant_algo") && config.text("quant_algo") != "FP8")
    refuse_format(config, "quant_algo", "FP8");
  const std::string method =
      one_of(config, "quant_method",
             {"awq", "gptq", "auto-round", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4"});
  if (method == "mxfp4") return QuantScheme{method, Packing::Mxfp4, {{1, kChunkCols}}, kMxfp4};
  if (method == "awq") return read_awq(config);
  if (method == "gptq") return read_gptq(config);
  if (method == "auto-round") return read_auto_round(config);
  return method == "compressed-tensors" ? read_compressed_tensors(config) : read_fp8(config);
}

}  // namespace lockstep
